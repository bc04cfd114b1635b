"""Collects a round's rows as cheaply as possible, and turns them into Arrow batches."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.kernels.summary import SKETCH_SIZE, statistics
from opscope.ops.op import Op
from opscope.store.schema import SCHEMAS
from opscope.values.reading import Deferred, Kind

_OP_FIELDS = (
    "op",
    "parent",
    "path",
    "kernel",
    "phase",
    "call",
    "type",
    "id",
    "execution",
    "arguments",
    "source",
)
TENSOR_FIELDS = ("op", "role", "index", "key", "kind", "summary", "payload")
_KIND_FIELDS = ("dtype", "shape", "device", "note", "view")
_OPS, _TENSORS = SCHEMAS["ops"], SCHEMAS["tensors"]

op_numbers = itertools.count()


class Rows:
    """Rows lie end to end in flat lists. A tuple for each would keep the garbage collector busy."""

    def __init__(self) -> None:
        self.ops: list[Any] = []
        self.tensors: list[Any] = []
        self.errors: dict[int, str] = {}
        # The number of each op that has a row and has not ended.
        self.running: dict[Op, int] = {}

    def add_op(self, op: Op, type_name: str, arguments: str, source: str | None) -> int:
        running, parent = self.running, op.parent
        while parent is not None and parent not in running:
            parent = parent.parent
        number = running[op] = next(op_numbers)
        self.ops += (
            number,
            None if parent is None else running[parent],
            op.unit.path,
            op.kernel,
            op.phase,
            op.call,
            type_name,
            op.id,
            op.execution,
            arguments,
            source,
        )
        return number

    def to_batches(self, round: int, rank: int, has_deferred: bool) -> dict[str, pa.RecordBatch]:
        ops = self._op_batch(round, rank)
        return {"tensors": self._tensor_batch(ops, has_deferred), "ops": ops}

    def _op_batch(self, round: int, rank: int) -> pa.RecordBatch:
        columns = _columns(self.ops, _OP_FIELDS)
        count = len(columns["op"])
        columns |= {
            "round": np.full(count, round),
            "rank": np.full(count, rank),
            "error": list(map(self.errors.get, columns["op"])) if self.errors else pa.nulls(count),
        }
        return pa.record_batch([pa.array(columns[f.name], f.type) for f in _OPS], _OPS)

    def _tensor_batch(self, ops: pa.RecordBatch, has_deferred: bool) -> pa.RecordBatch:
        rows = _columns(self.tensors, TENSOR_FIELDS)
        if has_deferred:
            for field in ("summary", "payload"):
                rows[field] = [getattr(v, field) if type(v) is Deferred else v for v in rows[field]]

        columns = {
            name: pa.array(rows[name], _TENSORS.field(name).type)
            for name in ("op", "role", "index", "payload")
        }
        owners = pc.index_in(columns["op"], ops["op"])
        for name in ("path", "kernel", "phase", "round", "call", "rank"):
            columns[name] = ops[name].take(owners)

        keys, no_key = pa.array(rows["key"], pa.string()), pa.scalar(None, pa.string())
        is_parameter = pc.starts_with(columns["role"], "parameter")
        columns["name"] = pc.if_else(is_parameter, keys, no_key)
        columns["argument"] = pc.if_else(is_parameter, no_key, keys)
        columns |= _kind_columns(rows["kind"]) | _statistic_columns(rows["summary"])
        return pa.record_batch([columns[name] for name in _TENSORS.names], _TENSORS)


def _columns(flat: list[Any], fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: flat[start :: len(fields)] for start, field in enumerate(fields)}


def _kind_columns(kinds: list[Kind]) -> dict[str, pa.Array]:
    positions = {kind: position for position, kind in enumerate(dict.fromkeys(kinds))}
    indices = pa.array(list(map(positions.__getitem__, kinds)), pa.int32())
    return {
        name: pa.array([getattr(k, name) for k in positions], _TENSORS.field(name).type).take(
            indices
        )
        for name in _KIND_FIELDS
    }


def _statistic_columns(summaries: list[bytes]) -> dict[str, pa.Array]:
    masked = statistics(summaries)
    sketch = masked.pop("sketch")
    columns = {name: pa.array(column) for name, column in masked.items()}
    unread = np.ma.getmaskarray(masked["checksum"])
    # Parquet wants a null list to be empty.
    ends = np.cumsum(np.where(unread, 0, SKETCH_SIZE))
    offsets = pa.array(np.concatenate([[0], ends]), pa.int32())
    values = sketch.data[~unread] if unread.any() else sketch.data
    columns["sketch"] = pa.ListArray.from_arrays(offsets, values.ravel(), mask=pa.array(unread))
    return columns
