"""Each module's time on the clock, from an inspection's `timings`."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opscope.store.run import RunFolder

_COLUMNS = ("path", "round", "start_ns", "end_ns", "overhead_ns")


@dataclass(frozen=True)
class ModuleTimes:
    """Those of a typical call, without opscope's own time."""

    by_path_ns: dict[str, float]
    total_ns: float | None


def module_times(
    store: RunFolder,
    rank: int,
    calls_ns: Sequence[Sequence[int]],
    layers: Iterable[str],
    typical: Callable[[Iterable[int]], float],
) -> ModuleTimes:
    """`calls_ns` has the start and end of each call that counts. Without any, every round does."""
    rows = [row for batch in store.batches("timings", rank, _COLUMNS) for row in batch.to_pylist()]
    starts = [start_ns for start_ns, _ in calls_ns]
    by_path: dict[str, Counter[int]] = defaultdict(Counter)
    totals: Counter[int] = Counter()
    busy_until_ns = 0
    for row in sorted(rows, key=lambda row: (row["start_ns"], -row["end_ns"])):
        call = bisect.bisect_right(starts, row["start_ns"]) - 1 if starts else row["round"]
        if call >= 0:
            duration_ns = max(row["end_ns"] - row["start_ns"] - row["overhead_ns"], 0)
            by_path[row["path"]][call] += duration_ns
            # One that ends before the outermost one has, ran inside it.
            if row["end_ns"] > busy_until_ns:
                busy_until_ns = row["end_ns"]
                totals[call] += duration_ns
    if not totals:
        return ModuleTimes({}, None)
    by_path_ns = {path: typical(times.values()) for path, times in by_path.items()}
    timed = [path for path in layers if path in by_path]
    # The whole is the sum of its parts. Each call may stall in some other layer, and the code
    # between the layers would get the blame for that.
    between = (ns - sum(by_path[path][call] for path in timed) for call, ns in totals.items())
    return ModuleTimes(
        by_path_ns, sum(map(by_path_ns.__getitem__, timed)) + max(typical(between), 0)
    )
