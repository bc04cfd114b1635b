"""A table's rows by round, turned into Python objects or NumPy arrays only when asked for."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.kernels.summary import SKETCH_SIZE
from opscope.store.run import RunFolder


class Batch:
    """Converting a column has a fixed cost, which all the rounds in a batch share."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch = batch
        self._lists: dict[str, list[Any]] = {}
        self._arrays: dict[object, NDArray[Any]] = {}

    def as_list(self, name: str) -> list[Any]:
        if name not in self._lists:
            self._lists[name] = to_list(self._batch[name])
        return self._lists[name]

    def derived(self, derive: Callable[[pa.RecordBatch], NDArray[Any]]) -> NDArray[Any]:
        if derive not in self._arrays:
            self._arrays[derive] = derive(self._batch)
        return self._arrays[derive]


class Stretch(NamedTuple):
    batch: Batch
    rows: slice


class RoundTable:
    """A backward pass may be written after later rounds, which then wait."""

    def __init__(self, store: RunFolder, name: str, rank: int, columns: Sequence[str]) -> None:
        self.counts: Counter[int] = Counter()
        for batch in store.batches(name, rank, ("round",)):
            self.counts.update(to_list(batch["round"]))
        batches = store.batches(name, rank, tuple(dict.fromkeys(("round", *columns))))
        if "source_format" not in store.manifest:  # Other readers hold the GIL.
            batches = _read_ahead(batches)
        self._stretches = _by_round(batches)
        self._waiting: defaultdict[int, list[Stretch]] = defaultdict(list)
        self._found: Counter[int] = Counter()

    def take(self, number: int) -> list[Stretch]:
        while self._found[number] < self.counts[number] and (found := next(self._stretches, None)):
            round, stretch = found
            self._waiting[round].append(stretch)
            self._found[round] += stretch.rows.stop - stretch.rows.start
        return self._waiting.pop(number, [])


def _read_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def _by_round(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, Stretch]]:
    for each in (batch for batch in batches if batch.num_rows):
        batch, rounds = Batch(each), each["round"].to_numpy(zero_copy_only=False)
        bounds = [0, *(np.flatnonzero(np.diff(rounds)) + 1).tolist(), len(rounds)]
        for start, end in itertools.pairwise(bounds):
            yield int(rounds[start]), Stretch(batch, slice(start, end))


def hashes(batch: pa.RecordBatch, names: Sequence[str]) -> NDArray[np.int64]:
    """Hash each row's texts and shapes, alike in every batch and run."""

    def of_column(column: pa.Array) -> NDArray[np.int64]:
        encoded = (
            column if pa.types.is_string(column.type) else _as_texts(column)
        ).dictionary_encode()
        distinct = np.array([*map(hash, encoded.dictionary.to_pylist()), 0])
        return distinct[encoded.indices.fill_null(-1).to_numpy()]  # type: ignore[no-any-return]

    return functools.reduce(
        lambda a, b: a * 1_000_003 + b, (of_column(batch[name]) for name in names)
    )


def _as_texts(lists: pa.Array) -> pa.Array:
    return pc.binary_join(lists.cast(pa.list_(pa.string())), " ")


def to_list(column: pa.Array) -> list[Any]:
    """Like `to_pylist`, but several times faster, with lists as tuples and sketches as bytes."""
    if column.null_count == len(column):
        return [None] * len(column)
    if pa.types.is_string(column.type):
        return _decoded(column, str)
    if not pa.types.is_list(column.type):
        values = (column.fill_null(0) if column.null_count else column).to_numpy()
        if not column.null_count:
            return values.tolist()  # type: ignore[no-any-return]
        return _spread(values[_valid(column)].tolist(), column)
    if pa.types.is_floating(column.type.value_type):
        sketches = column.flatten().to_numpy().view(f"V{8 * SKETCH_SIZE}")
        return _spread(sketches.tolist(), column)
    return _decoded(_as_texts(column), lambda text: tuple(map(int, text.split())))


def _decoded(texts: pa.Array, parse: Callable[[str], Any]) -> list[Any]:
    encoded = texts.dictionary_encode()
    distinct = [*map(parse, encoded.dictionary.to_pylist()), None]
    return list(map(distinct.__getitem__, encoded.indices.fill_null(-1).to_numpy().tolist()))


def _valid(column: pa.Array) -> NDArray[np.bool_]:
    return column.is_valid().to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _spread(present: list[Any], column: pa.Array) -> list[Any]:
    """Put None back where the column is null."""
    if not column.null_count:
        return present
    valid = _valid(column)
    positions = np.where(valid, np.cumsum(valid) - 1, -1).tolist()
    return list(map([*present, None].__getitem__, positions))
