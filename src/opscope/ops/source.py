"""The line of the user's code that led to an op."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_MAX_FUNCTIONS = 10_000
# By id(code): the code, which keeps its id taken, and its lines by instruction unless it is ours.
_lines: dict[int, tuple[CodeType, dict[int, str] | None]] = {}


def caller_frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)


def caller_source(skip: int) -> str | None:
    """Return `file:line` of the nearest caller that is neither torch nor opscope.

    The caller knows that `skip` frames above its own are ours.
    """
    frame: FrameType | None = sys._getframe(skip + 2)
    while frame is not None:
        code = frame.f_code
        known = _lines.get(id(code)) or _learn(code)
        if (lines := known[1]) is not None:
            # Working out a line number takes longer than all the rest.
            source = lines.get(frame.f_lasti)
            if source is None:
                text = f"{code.co_filename}:{frame.f_lineno}"
                source = lines[frame.f_lasti] = text.encode(errors="replace").decode()
            return source
        frame = frame.f_back
    return None


def _learn(code: CodeType) -> tuple[CodeType, dict[int, str] | None]:
    if len(_lines) > _MAX_FUNCTIONS:
        _lines.clear()
    known = _lines[id(code)] = code, None if code.co_filename.startswith(_LIBRARY_FOLDERS) else {}
    return known
