"""Arithmetic on whole columns, so that Python runs once per distinct value and not once per row."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Numbers = NDArray[np.float64]

_CHUNK_ROWS = 1 << 16
# A batch of one row still takes kilobytes of memory.
_CHUNK_BATCHES = 1 << 10


def integers(column: pa.Array, missing: int = 0) -> Integers:
    found: Integers = (column.fill_null(missing) if column.null_count else column).to_numpy()
    return found


def distinct(*columns: pa.Array | Integers) -> tuple[list[tuple[Any, ...]], Integers]:
    """Return the distinct rows in order of first sight, and each row's position among them."""
    arrays = [pa.array(c) if isinstance(c, np.ndarray) else c for c in columns]
    codes, count = _encoded(arrays[0])
    for array in arrays[1:]:
        more, radix = _encoded(array)
        codes, count = _encoded(pa.array(codes * radix + more))
    example = np.empty(count, np.int64)
    example[codes] = np.arange(len(codes))
    return list(zip(*(array.take(example).to_pylist() for array in arrays), strict=True)), codes


def mapped(function: Callable[..., Any], *columns: pa.Array | Integers) -> NDArray[Any]:
    """Return `function(*row)` for every row."""
    rows, codes = distinct(*columns)
    return np.array([function(*row) for row in rows])[codes]


def mapped_text(function: Callable[..., str], *columns: pa.Array | Integers) -> pa.Array:
    rows, codes = distinct(*columns)
    return pa.array([function(*row) for row in rows], pa.string()).take(codes)


def chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches and never part an op's rows, whatever sizes they were written in."""
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += len(batch)
        if len(held) >= _CHUNK_BATCHES:
            held = [pa.concat_batches(held)]
        if count >= _CHUNK_ROWS:
            whole = pa.concat_batches(held)
            ops = integers(whole["op"], -1)
            others = np.flatnonzero(ops != ops[-1])
            cut = int(others[-1]) + 1 if len(others) else count
            yield whole.slice(0, cut)
            held, count = [whole.slice(cut)], count - cut
    if count:
        yield pa.concat_batches(held)


class Sums:
    """Named running totals for keys that are numbered from 0 as they turn up."""

    def __init__(self) -> None:
        self._totals: dict[str, Numbers] = {}

    def add(self, keys: Integers, **values: NDArray[Any]) -> None:
        for name, weights in values.items():
            added = np.bincount(keys, weights)
            self._sized(name, len(added))[: len(added)] += added

    def keep_highest(self, keys: Integers, name: str, values: NDArray[Any]) -> None:
        if len(keys):
            np.maximum.at(self._sized(name, int(keys.max()) + 1), keys, values.astype(np.float64))

    def column(self, name: str, count: int) -> Numbers:
        return self._sized(name, count)[:count]

    def _sized(self, name: str, count: int) -> Numbers:
        totals = self._totals.get(name, np.zeros(0))
        if len(totals) < count:
            totals = self._totals[name] = np.pad(totals, (0, count - len(totals)))
        return totals


def _encoded(array: pa.Array) -> tuple[Integers, int]:
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)
