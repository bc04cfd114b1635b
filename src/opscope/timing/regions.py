"""Splits the time of parallel regions into work and waits."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from opscope.timing.columns import Integers, Numbers, integers

COLUMNS = (
    *("thread", "region", "fork_ns", "start_ns", "sync_ns", "end_ns"),
    *("overhead_ns", "inner_wait_ns"),
)
# A thread that finds no share for itself is at the barrier within this time.
_NO_SHARE_NS = 1000


def thread_times(rows: pa.RecordBatch) -> dict[str, Integers]:
    """Split each row of `timings`."""
    start, sync, end = (integers(rows[name]) for name in ("start_ns", "sync_ns", "end_ns"))
    fork, inner = integers(rows["fork_ns"], -1), integers(rows["inner_wait_ns"])
    times = {
        "work": sync - start - inner - integers(rows["overhead_ns"]),
        "wake_up": np.where(fork < 0, 0, start - fork),
        "barrier": end - sync,
        "inner_wait": inner,
    }
    return {name: np.maximum(values, 0) for name, values in times.items()}


class Regions(NamedTuple):
    region_of_row: Integers
    example_row: Integers
    threads: Integers
    times: dict[str, Numbers]


def regions_of(rows: pa.RecordBatch, times: dict[str, Integers]) -> Regions:
    """Share out each region's time on the clock as its threads spent theirs.

    Beside the parts of `times`, `imbalance` is the wait that uneven shares explain, and `alone`
    is that of the regions in which only one thread had a share at all.
    """
    op, region = integers(rows["op"]), integers(rows["region"])
    key = (op - op.min()) * (region.max() + 1) + region
    _, example, index, threads = np.unique(key, True, True, True)

    total = sum(times.values())
    thread_ns = np.bincount(index, total)
    # The caller's clock is the op's clock. Its row may have been dropped.
    caller_ns = np.bincount(index, np.where(integers(rows["thread"]) == 0, total, 0))
    clock_ns = np.where(caller_ns > 0, caller_ns, thread_ns / threads)
    scale = clock_ns / np.maximum(thread_ns, 1)

    sums = {name: np.bincount(index, values) for name, values in times.items()}
    busiest = np.zeros(len(example), np.int64)
    np.maximum.at(busiest, index, times["work"])
    waits = sums["barrier"] + sums["inner_wait"]
    sums["imbalance"] = np.minimum(busiest * threads - sums["work"], waits)
    others = (sums["work"] - busiest) / np.maximum(threads - 1, 1)
    is_alone = (others < _NO_SHARE_NS) & (others * 4 < busiest)
    sums["alone"] = np.where(is_alone, sums["imbalance"], 0)
    return Regions(index, example, threads, {name: ns * scale for name, ns in sums.items()})
