"""Reads a run one round at a time, so that it need not fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opscope.ops.identity import OpId
from opscope.store.run import RunFolder
from opscope.values.diff.columns import RoundTable, Stretch, to_list
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor

_Row = TypeVar("_Row")
_OP_COLUMNS = (
    *OpId._fields,
    *("op", "parent", "type", "id", "execution", "arguments", "source", "error"),
)
_TENSOR_COLUMNS = (
    *("op", "role", "index", "name", "argument", "dtype", "shape", "device", "note"),
    *("min", "max", "mean", "l2_norm", "nan_count", "inf_count", "neg_inf_count"),
    *("checksum", "sketch", "payload", "view"),
)


@dataclass(frozen=True, eq=False)
class RawRound:
    number: int
    rank: int
    is_decode: bool
    settings: str | None
    ops: list[Stretch]
    tensors: list[Stretch]

    def build(self) -> StoredRound:
        ops = _objects(self.ops, _OP_COLUMNS, StoredOp)
        tensors = _link(ops, _objects(self.tensors, _TENSOR_COLUMNS, StoredTensor))
        return StoredRound(self.number, self.rank, self.is_decode, self.settings, ops, tensors)


class RoundReader:
    """Reads one rank."""

    def __init__(self, store: RunFolder, rank: int) -> None:
        self._rank = rank
        self._ops = RoundTable(store, "ops", rank, _OP_COLUMNS)
        self._tensors = RoundTable(store, "tensors", rank, ("path", *_TENSOR_COLUMNS))
        self.row_counts = self._tensors.counts
        self.decoding: set[int] = set()
        self._settings: dict[int, str | None] = {}
        for batch in store.batches("rounds", rank, ("round", "stage", "settings")):
            for number, stage, settings in zip(*map(to_list, batch.columns), strict=True):
                # Another tool's are a guess.
                self._settings[number] = None if "source_format" in store.manifest else settings
                if stage == "decode":
                    self.decoding.add(number)

    def take(self, number: int) -> RawRound:
        rows = self._ops.take(number), self._tensors.take(number)
        return RawRound(
            number, self._rank, number in self.decoding, self._settings.get(number), *rows
        )


def _objects(
    stretches: list[Stretch], columns: Sequence[str], make: Callable[..., _Row]
) -> list[_Row]:
    objects: list[_Row] = []
    for batch, rows in stretches:
        objects += map(make, *(batch.as_list(name)[rows] for name in columns))
    return objects


def _link(ops: list[StoredOp], tensors: list[StoredTensor]) -> list[StoredTensor]:
    """Join rows to their ops, and drop those whose op was lost with the end of a run."""
    by_number: dict[Any, StoredOp] = {op.number: op for op in ops}
    calls = {(o.path, o.execution): o for o in ops if o.kernel is None and o.phase == "forward"}
    modules = {op.path for op in ops if op.kernel is None}
    for op in ops:
        op.parent, op.type = by_number.get(op.parent_number), op.type or None
        op.is_inner = op.phase == "recompute" or (op.kernel is not None and op.path in modules)
        if op.phase == "backward" and op.kernel is None:
            op.forward = calls.get((op.path, op.execution))
            op.parent = op.forward.parent if op.forward else None

    linked = [row for row in tensors if row.op in by_number and row.dtype and row.shape is not None]
    for position, row in enumerate(linked):
        row.op, row.position = by_number[row.op], position
        row.op.tensors.append(row)
    return linked
