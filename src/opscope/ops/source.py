"""The line of the user's code that led to an op."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


def caller_frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)


def caller_source() -> str | None:
    """Return `file:line` of the nearest caller that is neither torch nor opscope."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_FOLDERS):
            return _location(file, frame.f_lineno)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1 << 14)
def _location(file: str, line: int) -> str:
    return f"{file}:{line}".encode(errors="replace").decode()
