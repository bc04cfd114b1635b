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
    return {"-": "%2D", "~": "%7E"}.get(character) or quote(character, "", errors="surrogatepass")


def place_name(path: str, kernel: str | None) -> str:
    return path_name(path) if kernel is None else f"{path_name(path)}/{kernel}"


def printed_names(ops: Iterable[OpId]) -> dict[OpId, str]:
    """Name each op with just the parts that tell it from the rest of its run."""
    ops = list(ops)
    repeated = {(op.path, op.kernel) for op in ops if op.call}
    several_phases = any(op.phase != "forward" for op in ops)
    several_rounds = any(op.round for op in ops)
    several_ranks = any(op.rank for op in ops)

    def name(op: OpId) -> str:
        return (
            place_name(op.path, op.kernel)
            + (f"#{op.call}" if (op.path, op.kernel) in repeated else "")
            + (f"@{op.phase}" if several_phases else "")
            + (f"@round={op.round}" if several_rounds else "")
            + (f"@rank={op.rank}" if several_ranks else "")
        )

    return {op: name(op) for op in ops}
