"""When a rank's events ran, from the times that a run holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.comm.viewing.rows import distinct, numbers, steady_rows
from opscope.store.events import Event

Window = tuple[int, int]

_TOLD = ("op", "group", "path", "phase", "state")
_MOST_EVENTS = 20_000


@dataclass(frozen=True)
class Track:
    """A span for each event that ran. `which` indexes `events`, which lists repeats once."""

    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    which: NDArray[np.int64]
    events: list[Event]
    # From the steady step's start to its end.
    step: Window

    def mapped(self, number_of: Callable[[Event], int]) -> NDArray[np.int64]:
        """Return a number for each span, asking once for each of `events`."""
        return np.array([number_of(event) for event in self.events], np.int64)[self.which]


def clocked_track(rows: pa.Table, offset_ns: int = 0, detail: str = "bytes") -> Track:
    """Of rows that have `start_ns`. One without an end takes no time."""
    rows = rows.filter(rows["start_ns"].is_valid())

    def times(some: pa.Table) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        start_ns = numbers(some, "start_ns") + offset_ns
        return start_ns, np.fmax(start_ns, numbers(some, "end_ns") + offset_ns)

    start_ns, end_ns = times(steady_rows(rows)[1])
    step = (int(start_ns.min()), int(end_ns.max())) if len(rows) else (0, 0)
    return _track(rows, *times(rows), step, detail)


def laid_out_track(rows: pa.Table, steps_ns: Mapping[str, int]) -> Track:
    """Of rows that have durations alone. Each starts as soon as it may, in a step that starts
    when the one before has had its time."""
    columns = (rows[name].to_pylist() for name in ("event", "after", "step", "group"))
    durations_ns = np.nan_to_num(numbers(rows, "duration_ns"))
    ends: dict[int, float] = {}
    free: dict[str | None, float] = {}
    steps: dict[int, Window] = {}
    current, begun_ns, latest_ns = None, 0, 0
    for event, after, step, group, duration_ns in zip(*columns, durations_ns.tolist(), strict=True):
        if step != current:
            current, begun_ns = step, latest_ns
            latest_ns += steps_ns.get(str(step), 0)
        ready_ns = max([begun_ns, free.get(group, 0), *(ends.get(n, 0) for n in after or ())])
        ends[event] = free[group] = ready_ns + duration_ns
        latest_ns = max(latest_ns, int(ends[event]))
        steps[step] = begun_ns, latest_ns
    end_ns, steady = np.array(list(ends.values())), steady_rows(rows)[0]
    step = (0, latest_ns) if steady is None else steps[steady]
    return _track(rows, end_ns - durations_ns, end_ns, step, "bytes")


def _track(
    rows: pa.Table,
    start_ns: NDArray[np.float64],
    end_ns: NDArray[np.float64],
    step: Window,
    detail: str,
) -> Track:
    events, which = distinct(rows, (*_TOLD, detail))
    if len(events) > _MOST_EVENTS:
        events, which = distinct(rows, _TOLD)
    return Track(start_ns.astype(np.int64), end_ns.astype(np.int64), which, events, step)
