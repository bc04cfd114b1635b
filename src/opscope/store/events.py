"""The one workload model: what a rank computes and sends, and what each event waits for.

A rank's events are listed in the order in which it issues them. An event starts once all that it
is `after` have ended. So two events overlap unless a chain of `after` leads from one to the other.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

COMPUTE = "compute"
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")
TRANSFERS = ("send", "recv")
MAX_RANKS = 1 << 24
# The `step` of what belongs to none: broadcasting weights at the start, saving them at the end.
NO_STEP = -1
_LAYER = re.compile(r"([^.]*\.)*?[0-9]+(?![^.])")

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}


class Event(NamedTuple):
    """A row of the table `events`, less its rank. docs/format.md explains each field."""

    op: str
    path: str = ""
    phase: str = "forward"
    name: str | None = None

    group: str | None = None
    members: str | None = None
    dtype: str | None = None
    bytes: int | None = None
    peer: int | None = None
    send_splits: Sequence[int] | None = None
    recv_splits: Sequence[int] | None = None

    kind: str | None = None
    flops: int | None = None
    moved_bytes: int | None = None
    gemm: Sequence[int] | None = None
    saved_bytes: int | None = None

    duration_ns: int | None = None
    state: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None

    event: int = 0
    after: Sequence[int] = ()
    step: int = 0
    micro_batch: int | None = None


def group_size(event: Event) -> int | None:
    return None if event.members is None else len(ranks_in(event.members))


def taken_ns(event: Event) -> int | None:
    if event.start_ns is not None and event.end_ns is not None:
        return event.end_ns - event.start_ns
    return event.duration_ns


def layer_of(path: str) -> str | None:
    """Return the numbered block that a module is in: `model.layers.3` for `model.layers.3.mlp`."""
    found = _LAYER.match(path)
    return found and found[0]


def members_text(ranks: Iterable[int]) -> str:
    """Write a group's ranks, in their order, as `0-7`, `3-16379:8` or `0-1,8-9`."""
    if isinstance(ranks, range) and ranks.step > 0:
        return _run_text(ranks)
    runs: list[range] = []
    for rank in ranks:
        last = runs[-1] if runs else range(0)
        if len(last) == 1 and rank > last[0]:
            runs[-1] = range(last[0], rank + 1, rank - last[0])
        elif last and rank == last[-1] + last.step:
            runs[-1] = range(last[0], rank + 1, last.step)
        else:
            runs.append(range(rank, rank + 1))
    return ",".join(map(_run_text, runs))


def _run_text(run: range) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}" + (f":{run.step}" if run.step > 1 else "")


@functools.lru_cache(maxsize=4096)
def ranks_in(members: str) -> Sequence[int]:
    """Read what `members_text` wrote. Evenly spaced ranks come back as a `range`."""
    runs = []
    for run in members.split(","):
        bounds, _, stride = run.partition(":")
        first, _, last = bounds.partition("-")
        runs.append(range(int(first), int(last or first) + 1, int(stride or 1)))
    return runs[0] if len(runs) == 1 else tuple(rank for run in runs for rank in run)
