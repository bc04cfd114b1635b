"""The spools of a llama.cpp profile, which lie in its run until they have become its tables.

They are converted only once the program has ended, so that this takes no core from it.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from opscope.formats.ggml.profile import ProfileTables
from opscope.formats.ggml.spool import Spool
from opscope.messages import counted, gist
from opscope.ops.selector import parse_selectors
from opscope.store.manifest import read_json, write_json
from opscope.store.naming import SPOOLS
from opscope.store.recording import Recording
from opscope.store.run import RunFolder
from opscope.timing.choice import Choice, Wanted

_SETTINGS = "settings.json"


@dataclass(frozen=True)
class SpoolSettings:
    only: list[str]
    threads: int | None
    warm_up: int | None


@contextlib.contextmanager
def spooling(folder: Path, settings: SpoolSettings) -> Iterator[Path]:
    """Give the folder for the spools. While it is locked, readers of the run leave it alone."""
    spools = folder / SPOOLS
    shutil.rmtree(spools, ignore_errors=True)  # of a killed run that this one replaces
    spools.mkdir()
    write_json(spools / _SETTINGS, asdict(settings))
    with (spools / _SETTINGS).open() as lock:
        with contextlib.suppress(OSError):  # Without locks, readers cannot get one either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield spools
        finally:
            shutil.rmtree(spools, ignore_errors=True)


def rescue_spools(folder: Path) -> None:
    """Finish a run whose `opscope profile` was killed along with the program."""
    file = folder / SPOOLS / _SETTINGS
    with contextlib.suppress(OSError), file.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.access(folder, os.W_OK) and not RunFolder(folder).ranks():
            convert_spools(folder, SpoolSettings(**read_json(file)), "opscope was killed")
            shutil.rmtree(file.parent)


def convert_spools(folder: Path, settings: SpoolSettings, ending: str | None) -> list[str]:
    """Make a rank of each process, and return a message for each selector that matched nothing.

    `ending` says what cut the program short, if anything did.
    """
    choice = Choice(RunFolder(folder), Wanted(parse_selectors(settings.only)))
    for file in sorted((folder / SPOOLS).glob("*.spool")):
        # The cap was the spool's to keep. Notices are shown with the run.
        recording = Recording(folder, "profile", sys.maxsize, is_quiet=True)
        try:
            _convert(Spool(file), recording, settings, choice)
        except OSError as error:
            recording.notice(f"later rounds were lost, as writing failed ({error.strerror})")
            recording.close("stopped")
        except (struct.error, LookupError, ValueError, ArithmeticError) as error:
            recording.notice(f"later rounds were lost, as {file.name} is damaged ({gist(error)})")
            recording.close("stopped")
        except KeyboardInterrupt:
            recording.notice("later rounds were lost, as Ctrl-C came while they were being written")
            recording.close("stopped")
            break
        if ending:
            recording.notice(f"{ending}; every round that had finished is here")
        recording.close("killed" if ending else "complete")
    return list(choice.unmatched().values())


def _convert(spool: Spool, recording: Recording, settings: SpoolSettings, choice: Choice) -> None:
    writer = recording.writer()
    writer.update_record(pid=spool.pid)
    tables = ProfileTables(spool, writer.rank, settings.only, settings.warm_up)
    described = -1
    for piece in tables.pieces():
        if described != tables.models.path_count():
            described = tables.models.path_count()
            recording.set_model(tables.models.describe())
        recording.commit(_chosen(piece, choice, writer.rank) if settings.only else piece)

    for notice in spool.notices:
        recording.notice(notice)
    if spool.dropped_events:
        reason = os.strerror(spool.error_number) if spool.error_number else "no room"
        recording.notice(
            f"dropped {counted(spool.dropped_events, 'event')} ({reason}); record a shorter run, "
            "free some space, or raise OPSCOPE_GGML_MAX_BYTES"
        )
    if settings.threads and (others := tables.thread_counts - {settings.threads}):
        recording.notice(
            f"--threads is {settings.threads}, but the program computed with {max(others)}; "
            "give it the count in its own way"
        )


def _chosen(
    piece: dict[str, pa.RecordBatch], choice: Choice, rank: int
) -> dict[str, pa.RecordBatch]:
    spans, timings = piece["spans"], piece["timings"]
    taken = spans["kernel"].is_null().to_numpy(zero_copy_only=False, writable=True)  # the rounds
    taken[~taken] = choice.mask(rank, spans.filter(~taken))
    has_span = np.isin(timings["op"].to_numpy(), spans["op"].to_numpy()[taken])
    return piece | {"spans": spans.filter(taken), "timings": timings.filter(has_span)}
