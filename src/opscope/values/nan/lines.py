"""The lines of code behind kernels that no line of the user's calls directly."""

import threading
from pathlib import Path

import torch

from opscope.ops.source import caller_frames
from opscope.torch_private.autograd import next_node_number

_MAX_NODES = 1 << 16
_OURS, _TORCH = (
    f"{folder}/" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent)
)

Line = tuple[str | None, str | None]  # file:line, and a kernel's name


class ForwardLines:
    """Remembers which kernel and line made each recent autograd node."""

    def __init__(self) -> None:
        self._newer: dict[int, Line] = {}
        self._older: dict[int, Line] = {}
        self._thread = threading.local()

    def unclaimed_node(self) -> int | None:
        """Autograd makes a node just before its kernel runs, so the next kernel claims it."""
        number = next_node_number() - 1
        if number == getattr(self._thread, "claimed", None):
            return None
        self._thread.claimed = number
        return number

    def note(self, node: int, line: Line) -> None:
        if len(self._newer) >= _MAX_NODES:
            self._older, self._newer = self._newer, {}
        self._newer[node] = line

    def of_node(self, node: int) -> Line:
        return self._newer.get(node) or self._older.get(node) or (None, None)


def torch_source() -> str | None:
    """Return the line that called this kernel, if it is torch's own: an optimiser's, say."""
    for frame in caller_frames():
        file = frame.f_code.co_filename
        if not file.startswith(_OURS):
            is_torch = file.startswith(_TORCH)
            return f"torch/{file.removeprefix(_TORCH)}:{frame.f_lineno}" if is_torch else None
    return None
