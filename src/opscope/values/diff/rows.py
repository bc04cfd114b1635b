"""A run's rows as objects, one round at a time, so that a run need not fit in memory."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.kernels.summary import SKETCH_SIZE
from opscope.ops.identity import OpId, Phase
from opscope.store.run import RunFolder

Shape = tuple[int, ...]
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
_GRADIENTS = {"input": "gradient of output", "output": "gradient of input"}
_GRADIENTS |= {"parameter_grad": "gradient of", "parameter": "parameter"}


@dataclass(eq=False, slots=True)
class StoredOp:
    path: str
    kernel: str | None
    phase: Phase
    round: int
    call: int
    rank: int
    number: int
    parent_number: int | None
    type: str | None
    alias: str | None
    execution: int | None
    arguments: str | None
    source: str | None
    error: str | None
    parent: "StoredOp | None" = None
    # For a module's backward: the call that it differentiates.
    forward: "StoredOp | None" = None
    # A kernel whose module is recorded too, or a recomputation. The module answers for it.
    is_inner: bool = False
    tensors: "list[StoredTensor]" = field(default_factory=list)

    @property
    def id(self) -> OpId:
        return OpId(self.path, self.kernel, self.phase, self.round, self.call, self.rank)


@dataclass(eq=False, slots=True)
class StoredTensor:
    op: StoredOp  # its number, until the round is linked
    role: str
    index: int
    name: str | None
    argument: str | None
    dtype: str
    shape: Shape | None
    device: str | None
    note: str | None
    min: float | None
    max: float | None
    mean: float | None
    l2_norm: float | None
    nan_count: int | None
    inf_count: int | None
    neg_inf_count: int | None
    checksum: int | None
    sketch_bytes: bytes | None
    payload: int | None
    view: Shape | None
    position: int = 0  # in the order of its round's events

    @property
    def sketch(self) -> NDArray[np.float64] | None:
        return None if self.sketch_bytes is None else np.frombuffer(self.sketch_bytes)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def strays(self) -> tuple[bool, bool]:
        """Whether it has NaN, and whether +Inf. A -inf may be a mask."""
        return bool(self.nan_count), (self.inf_count or 0) > (self.neg_inf_count or 0)

    @property
    def label(self) -> str:
        key = self.name or self.argument
        is_named = key and not key.isdecimal() and key not in ("input", "output")
        role = _GRADIENTS[self.role] if self.op.phase == "backward" else self.role
        return f"{role} {key if is_named else self.index}"


@dataclass(eq=False, slots=True)
class StoredRound:
    number: int
    rank: int
    is_decode: bool
    settings: str | None
    ops: list[StoredOp]
    tensors: list[StoredTensor]

    def release(self) -> None:
        """Cut the cycles between ops and rows, so that both are freed at once."""
        for op in self.ops:
            op.tensors = []

    def outermost(self) -> list[StoredOp]:
        """List the forward ops that no recorded op is around: usually just the root."""
        return [o for o in self.ops if not o.parent and o.phase == "forward" and not o.is_inner]


class RoundReader:
    """Reads one rank. A backward pass may be written after later rounds, which then wait."""

    def __init__(self, store: RunFolder, rank: int) -> None:
        self._rank = rank
        self._ops = _Table(store, "ops", rank, _OP_COLUMNS, StoredOp)
        self._tensors = _Table(store, "tensors", rank, _TENSOR_COLUMNS, StoredTensor)
        self.row_counts = self._tensors.counts
        self.decoding: set[int] = set()
        self._settings: dict[int, str | None] = {}
        for batch in store.batches("rounds", rank, ("round", "stage", "settings")):
            for number, stage, settings in zip(*map(_to_list, batch.columns), strict=True):
                # Another tool's are a guess.
                self._settings[number] = None if "source_format" in store.manifest else settings
                if stage == "decode":
                    self.decoding.add(number)

    def take(self, number: int) -> StoredRound:
        ops = self._ops.take(number)
        tensors = _link(ops, self._tensors.take(number))
        is_decode, settings = number in self.decoding, self._settings.get(number)
        return StoredRound(number, self._rank, is_decode, settings, ops, tensors)


class _Table(Generic[_Row]):
    def __init__(
        self,
        store: RunFolder,
        name: str,
        rank: int,
        columns: Sequence[str],
        make: Callable[..., _Row],
    ) -> None:
        self.counts: Counter[int] = Counter()
        for batch in store.batches(name, rank, ("round",)):
            self.counts.update(_to_list(batch["round"]))
        batches = store.batches(name, rank, tuple(dict.fromkeys(("round", *columns))))
        if "source_format" not in store.manifest:  # Other readers hold the GIL.
            batches = _read_ahead(batches)
        self._rows = _by_round(batches, columns, make)
        self._waiting: defaultdict[int, list[_Row]] = defaultdict(list)

    def take(self, number: int) -> list[_Row]:
        while len(self._waiting[number]) < self.counts[number]:
            rows = next(self._rows, None)
            if rows is None:
                break
            self._waiting[rows[0]] += rows[1]
        return self._waiting.pop(number)


def _read_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def _by_round(
    batches: Iterator[pa.RecordBatch], columns: Sequence[str], make: Callable[..., _Row]
) -> Iterator[tuple[int, Iterator[_Row]]]:
    """Yield each stretch of one round's rows. They are made only as they are taken."""
    for batch in batches:
        rows = map(make, *(_to_list(batch[name]) for name in columns))
        for round, same in itertools.groupby(_to_list(batch["round"])):
            yield round, itertools.islice(rows, len(list(same)))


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


def _to_list(column: pa.Array) -> list[Any]:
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
    texts = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    return _decoded(texts, lambda text: tuple(map(int, text.split())))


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
