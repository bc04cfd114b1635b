"""A run's values, summed up in one pass: by op over all rounds, and by layer in each round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.formats.foreign import lineage
from opscope.ops.identity import Namer, OpId
from opscope.ops.unit import Unit, units_from
from opscope.store.run import RunFolder
from opscope.store.tables import schema_of
from opscope.values.listing import STATISTICS, op_id
from opscope.values.overview import earliest_stray, stray_counts

_CHUNK_ROWS = 1 << 16
_KEYS = ("path", "kernel", "phase", "role", "index", "name")
_COLUMNS = (*OpId._fields, "role", "index", "name", "dtype", "shape", *STATISTICS, "neg_inf_count")
_SUMMED = (
    "calls",
    "count",
    "total",
    "squared_count",
    "squares",
    "nan_count",
    "inf_count",
    "strays",
)
_FOLDS = dict.fromkeys(_SUMMED, "sum") | {"min": "min", "max": "max", "round": "max", "call": "max"}


@dataclass(frozen=True)
class Slot:
    """One tensor of one op, over all calls, rounds and ranks. Its dtype and shape are the first."""

    path: str
    kernel: str | None
    phase: str
    role: str
    index: int
    name: str | None
    dtype: str | None
    shape: list[int] | None
    calls: int
    min: float | None
    max: float | None
    mean: float | None
    rms: float | None
    nan_count: int | None
    inf_count: int | None
    # NaN and +Inf; -inf is usually a mask.
    strays: int | None


@dataclass(frozen=True)
class Digest:
    units: dict[str, Unit]
    tensors: int
    rounds: int
    slots: list[Slot]  # in the order in which they first appear
    # The layers' paths or, where those were not recorded, the outermost that were.
    layers: list[str]
    # A row for each layer's first output, and for the gradient of that: its `path`, `phase`,
    # `round`, `rank`, `peak` (the largest finite magnitude), `rms` and `strays`.
    history: pa.Table
    first_stray: OpId | None
    namer: Namer


def digest_of(store: RunFolder) -> Digest:
    units: dict[str, Unit] = {}
    for rank in store.ranks():  # Each stage of a pipeline has a tree of its own.
        units = units_from(store.rank_record(rank)["model"]) | units
    layers, has_modules, rounds = _outline(store, units)
    sums = _measured(schema_of("tensors", _COLUMNS).empty_table())
    history, tensors = [_history(sums, layers, has_modules)], 0
    first_stray: OpId | None = None
    for rows in map(_measured, _chunks(store, _COLUMNS)):
        tensors += len(rows)
        sums = _folded(pa.concat_tables([sums, rows]))
        history.append(_history(rows, layers, has_modules))
        first_stray = earliest_stray(rows, first_stray)
    extremes = sums.select(OpId._fields).to_pylist()
    last_rank = OpId("", rank=max(store.ranks(), default=0))
    return Digest(
        units,
        tensors,
        rounds,
        _slots(sums),
        layers,
        pa.concat_tables(history),
        first_stray,
        Namer([*map(op_id, extremes), last_rank]),
    )


def _chunks(store: RunFolder, columns: Sequence[str]) -> Iterator[pa.Table]:
    """A run that was killed has a batch for each round, and each step below has a fixed cost."""
    waiting: list[pa.RecordBatch] = []
    count = 0
    for rank in store.ranks():
        for batch in store.batches("tensors", rank, columns):
            waiting.append(batch)
            if (count := count + len(batch)) >= _CHUNK_ROWS:
                yield pa.Table.from_batches(waiting).combine_chunks()
                waiting, count = [], 0
    if count:
        yield pa.Table.from_batches(waiting).combine_chunks()


def _outline(store: RunFolder, units: dict[str, Unit]) -> tuple[list[str], bool, int]:
    """Return the layers in the order that they ran, whether they are modules, and the rounds."""
    modules: dict[str, None] = {}
    owners: dict[str, None] = {}
    rounds: set[int] = set()
    for rows in _chunks(store, ("path", "kernel", "round")):
        own = rows["path"].filter(pc.is_null(rows["kernel"]))
        modules |= dict.fromkeys(pc.unique(own).to_pylist())
        owners |= dict.fromkeys(pc.unique(rows["path"]).to_pylist())
        rounds.update(pc.unique(rows["round"]).to_pylist())
    inner = {path for path in modules if path not in units or units[path].level != "container"}
    outermost = [p for p in modules if p in inner and inner.isdisjoint(lineage(p)[:-1])]
    return outermost or list(modules or owners), bool(modules), len(rounds)


def _measured(rows: pa.Table) -> pa.Table:
    """Turn each row's statistics into sums, which can be added to other rows'."""
    shapes = rows["shape"].combine_chunks()
    sizes = np.ones(len(rows))
    extents = shapes.flatten().to_numpy(zero_copy_only=False).astype(float)
    np.multiply.at(sizes, pc.list_parent_indices(shapes).to_numpy(), extents)
    not_finite = pc.add(rows["nan_count"], rows["inf_count"])
    count = pc.subtract(
        pa.array(sizes, mask=~np.asarray(shapes.is_valid())), not_finite.fill_null(0)
    )
    sums = {
        "calls": pa.repeat(1, len(rows)),
        "count": pc.if_else(pc.is_valid(rows["mean"]), count, None),
        "total": pc.multiply(rows["mean"], count),
        "squared_count": pc.if_else(pc.is_valid(rows["l2_norm"]), count, None),
        "squares": pc.multiply(rows["l2_norm"], rows["l2_norm"]),
        "strays": stray_counts(rows),
    }
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | sums)


def _folded(rows: pa.Table) -> pa.Table:
    numbered = rows.append_column("row", pa.arange(0, len(rows)))
    groups = numbered.group_by(_KEYS, use_threads=False)
    found = groups.aggregate([*_FOLDS.items(), ("row", "min")]).sort_by("row_min")
    firsts = rows.take(found["row_min"])
    folds = {name: found[f"{name}_{how}"] for name, how in _FOLDS.items()}
    return pa.table({name: folds.get(name, firsts[name]) for name in rows.column_names})


def _history(rows: pa.Table, layers: list[str], has_modules: bool) -> pa.Table:
    role = pc.if_else(pc.equal(rows["phase"], "backward"), "input", "output")
    rows = rows.filter(
        pc.and_(
            pc.and_(pc.equal(rows["role"], role), pc.equal(rows["index"], 0)),
            pc.and_(
                pc.is_in(rows["path"], pa.array(layers, pa.string())),
                pc.equal(pc.is_null(rows["kernel"]), has_modules),
            ),
        )
    )
    peak = pc.max_element_wise(pc.abs(rows["min"]), pc.abs(rows["max"]))
    kept = rows.select(["path", "phase", "round", "rank", "strays"])
    return kept.append_column("peak", peak).append_column("rms", _rms(rows))


def _slots(sums: pa.Table) -> list[Slot]:
    mean = _ratio(sums["total"], sums["count"])
    sums = sums.set_column(sums.schema.get_field_index("mean"), "mean", mean)
    rows = sums.append_column("rms", _rms(sums)).select(list(Slot.__annotations__))
    return [Slot(**row) for row in rows.to_pylist()]


def _rms(rows: pa.Table) -> pa.ChunkedArray:
    return pc.sqrt(_ratio(rows["squares"], rows["squared_count"]))


def _ratio(sums: pa.ChunkedArray, counts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.divide(sums, pc.if_else(pc.greater(counts, 0), counts, None))
