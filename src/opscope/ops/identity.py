"""The one name of an op: `path/kernel#call@phase@round=N@rank=N`, less what is not needed."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote

Phase = Literal["forward", "backward", "recompute"]
PHASES: tuple[Phase, ...] = get_args(Phase)

# The root's path is empty, which cannot be seen or pasted.
ROOT_NAME = "."


class OpId(NamedTuple):
    path: str
    kernel: str | None = None
    phase: Phase = "forward"
    round: int = 0
    call: int = 0
    rank: int = 0


def path_name(path: str) -> str:
    """Percent-encode whatever a selector or a shell would take for syntax."""
    return re.sub(r"[^\w.\-]|^-", lambda found: _encoded(found[0]), path) or ROOT_NAME


def _encoded(character: str) -> str:
    return {"-": "%2D", "~": "%7E"}.get(character) or quote(character, "", errors="replace")


def place_name(path: str, kernel: str | None) -> str:
    return path_name(path) if kernel is None else f"{path_name(path)}/{kernel}"


class Namer:
    """Names each op with just the parts that tell it from the others of its run."""

    def __init__(self, ops: Iterable[OpId]) -> None:
        self._repeated: set[tuple[str, str | None]] = set()
        self._needs_phase = self._needs_round = self._needs_rank = False
        for op in ops:
            if op.call:
                self._repeated.add((op.path, op.kernel))
            self._needs_phase |= op.phase != "forward"
            self._needs_round |= op.round != 0
            self._needs_rank |= op.rank != 0

    def name(self, op: OpId) -> str:
        return (
            place_name(op.path, op.kernel)
            + (f"#{op.call}" if (op.path, op.kernel) in self._repeated else "")
            + (f"@{op.phase}" if self._needs_phase else "")
            + (f"@round={op.round}" if self._needs_round else "")
            + (f"@rank={op.rank}" if self._needs_rank else "")
        )
