"""Cuts a stored rank's forward rows back into pieces of one round each, a few at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.store.run import RunFolder
from opscope.store.schema import SCHEMAS

# A round has no end if the root is never called; it is cut between two outermost ops.
_PIECE_OPS = 20_000


def forward_commits(
    store: RunFolder, rank: int, root_of: Callable[[str], str]
) -> Iterator[dict[str, pa.RecordBatch]]:
    rounds = _joined("rounds", list(store.batches("rounds", rank)))
    keys = zip(rounds["root"].to_pylist(), rounds["round"].to_pylist(), strict=True)
    positions = {key: position for position, key in enumerate(keys)}
    tensors = _TensorQueue(_forward(store, "tensors", rank))
    for key, ops in _pieces(_forward(store, "ops", rank), root_of):
        commit = {"ops": ops, "tensors": tensors.take(ops["op"])}
        if key in positions:  # A kill can come between the tables of one commit.
            yield commit | {"rounds": rounds.slice(positions[key], 1)}


def _forward(store: RunFolder, table: str, rank: int) -> Iterator[pa.RecordBatch]:
    for batch in store.batches(table, rank):
        yield batch.filter(pc.equal(batch["phase"], "forward"))


def _pieces(
    batches: Iterator[pa.RecordBatch], root_of: Callable[[str], str]
) -> Iterator[tuple[tuple[str, int], pa.RecordBatch]]:
    parts: list[pa.RecordBatch] = []
    current, size = ("", 0), 0
    for batch in batches:
        start = 0
        columns = (batch[name].to_pylist() for name in ("path", "round", "parent"))
        for position, (path, round, parent) in enumerate(zip(*columns, strict=True)):
            key = root_of(path), round
            if size and (key != current or (size >= _PIECE_OPS and parent is None)):
                yield current, _joined("ops", [*parts, batch[start:position]])
                parts, start, size = [], position, 0
            current, size = key, size + 1
        parts.append(batch[start:])
    if size:
        yield current, _joined("ops", parts)


class _TensorQueue:
    """Both tables were appended to together, so a piece's tensors are the next in line."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._head = next(batches, None)

    def take(self, ops: pa.Array) -> pa.RecordBatch:
        parts = []
        while self._head is not None:
            others = np.flatnonzero(~np.isin(self._head["op"].to_numpy(), ops.to_numpy()))
            if others.size:
                end = int(others[0])
                parts.append(self._head[:end])
                self._head = self._head[end:]
                break
            parts.append(self._head)
            self._head = next(self._batches, None)
        return _joined("tensors", parts)


def _joined(table: str, parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    schema = SCHEMAS[table]
    whole = pa.Table.from_batches([part.cast(schema) for part in parts], schema)
    columns = [column.combine_chunks() for column in whole.columns]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
