"""A rank's calls, summed by any of their columns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.comm.predicting.network import bus_factor
from opscope.comm.replaying.results import Row
from opscope.comm.viewing.rows import distinct, numbers
from opscope.store.events import COMPUTE, TRANSFERS, Event, group_size

# An uneven all-to-all has a new size each time. Beyond so many, near ones count as one.
_MOST_SIZES, _SIZES_A_DOUBLING = 400, 8


class Sum(NamedTuple):
    # It has the columns that were summed by.
    event: Event
    calls: int
    bytes: float
    # Of the calls that were timed. `bus_bytes` is NaN where a group's size is not known.
    taken_ns: float
    bus_bytes: float

    @property
    def busbw(self) -> float | None:
        """In bytes a second, as nccl-tests has it."""
        is_known = self.taken_ns and not math.isnan(self.bus_bytes)
        return self.bus_bytes / self.taken_ns * 1e9 if is_known else None


class Traffic:
    def __init__(self, rows: pa.Table, replayed: Sequence[Row] = ()) -> None:
        """A replay's summary has better times than one rank, which also waits for late ones."""
        rows = rows.filter(pc.not_equal(rows["op"], COMPUTE))
        kinds, which = distinct(rows, ("op", "group", "members", "bytes"))
        self._bytes = np.nan_to_num(numbers(rows, "bytes"))
        taken_ns = numbers(rows, "duration_ns")
        if replayed:
            means_ns = _mean_times(kinds, replayed)[which]
            taken_ns = np.where(np.isnan(means_ns), taken_ns, means_ns)
        factors = np.array([_bus_factor(kind) for kind in kinds])[which]
        self._bus_bytes = np.where(np.isnan(taken_ns), 0, self._bytes * factors)
        self._taken_ns = np.nan_to_num(taken_ns)
        self.is_timed = bool(self._taken_ns.any())

        sizes = self._bytes
        self.has_rounded_sizes = len({kind.bytes for kind in kinds}) > _MOST_SIZES
        if self.has_rounded_sizes:
            marks = np.round(np.log2(np.maximum(sizes, 1)) * _SIZES_A_DOUBLING)
            sizes = np.round(np.exp2(marks / _SIZES_A_DOUBLING)) * (sizes > 0)
        self._rows = rows.drop_columns("bytes").append_column("bytes", pa.array(sizes))

    def by(self, *columns: str) -> list[Sum]:
        """They come in the order in which they first occur."""
        events, which = distinct(self._rows, columns)
        amounts = (None, self._bytes, self._taken_ns, self._bus_bytes)
        sums = (np.bincount(which, amount).tolist() for amount in amounts)
        return list(map(Sum._make, zip(events, *sums, strict=True)))


def _bus_factor(event: Event) -> float:
    ranks = _ranks(event)
    return math.nan if ranks is None else bus_factor(event.op, ranks)


def _ranks(event: Event) -> int | None:
    return 2 if event.op in TRANSFERS else group_size(event)


def _mean_times(kinds: Sequence[Event], replayed: Sequence[Row]) -> NDArray[np.float64]:
    alike: dict[object, list[Row]] = defaultdict(list)
    for row in replayed:
        alike[row.op, row.group, row.ranks, row.bytes].append(row)

    def mean_ns(event: Event) -> float:
        op = "send" if event.op in TRANSFERS else event.op
        rows = alike.get((op, event.group, _ranks(event), event.bytes or 0))
        if not rows:
            return math.nan
        return sum(row.count * row.mean_ns for row in rows) / sum(row.count for row in rows)

    return np.array([mean_ns(kind) for kind in kinds])
