"""Ending a supervised program once it has shown all that the command wanted."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn

from opscope.errors import InputError
from opscope.store.recording import Recording
from opscope.store.run import RunFolder


def end_program(recording: Recording, code: int) -> NoReturn:
    """Not by an exception, after which a script might save a checkpoint or try again."""
    recording.close()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)


def refuse_program(recording: Recording, error: Exception) -> NoReturn:
    """Leave the error in the run, for the command to report once for all the ranks."""
    recording.writer().update_record(refusal=str(error))
    end_program(recording, 2)


def raise_refusal(folder: Path) -> None:
    for refusal in RunFolder(folder).recorded("refusal"):
        raise InputError(refusal)
