"""What a run holds, in brief: its totals, and each layer's output."""

import math
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from opscope.ops.identity import OpId
from opscope.store.folder import size_of_run
from opscope.store.run import RunFolder
from opscope.values.listing import STATISTICS, namer_of, op_id


@dataclass(frozen=True)
class Totals:
    folder: Path
    ranks: int
    rounds: int
    ops: int
    tensors: int
    size_bytes: int
    # The first op whose output has a NaN or +Inf; -inf is usually a mask.
    first_non_finite: str | None
    stopped_early: bool
    notices: list[str]


def totals_of(store: RunFolder) -> Totals:
    ops = tensors = 0
    first: OpId | None = None
    columns = (*OpId._fields, "role", "nan_count", "inf_count", "neg_inf_count")
    for rank in store.ranks():
        ops += sum(batch.num_rows for batch in store.batches("ops", rank, ["op"]))
        for batch in store.batches("tensors", rank, columns):
            tensors += batch.num_rows
            if first is None:
                count = pc.add(batch["nan_count"], batch["inf_count"])
                is_bad = pc.greater(count, batch["neg_inf_count"])
                bad = batch.filter(pc.and_(is_bad, pc.equal(batch["role"], "output")))
                first = op_id(bad.slice(0, 1).to_pylist()[0]) if bad.num_rows else None
    return Totals(
        folder=store.folder,
        ranks=len(store.ranks()),
        rounds=len(store.table("rounds", ["round"])["round"].unique()),
        ops=ops,
        tensors=tensors,
        size_bytes=size_of_run(store.folder),
        first_non_finite=None if first is None else namer_of(store).name(first),
        stopped_early=any(store.rank_record(r)["status"] == "stopped" for r in store.ranks()),
        notices=store.notices(),
    )


@dataclass
class LayerOutput:
    """A layer's first output. The shape and norm are its first call's; the rest covers all."""

    shape: list[int] | None
    dtype: str
    l2_norm: float | None
    min: float | None = None
    max: float | None = None
    # These two count in every output of the layer.
    nan_count: int = 0
    inf_count: int = 0


def layer_outputs(store: RunFolder) -> dict[str, LayerOutput]:
    layers: dict[str, LayerOutput] = {}
    columns = ("path", "phase", "role", "index", "shape", "dtype", *STATISTICS)
    for rank in store.ranks():
        for batch in store.batches("tensors", rank, columns):
            wanted = pc.and_(pc.equal(batch["role"], "output"), pc.equal(batch["phase"], "forward"))
            for row in batch.filter(wanted).to_pylist():
                first = LayerOutput(row["shape"], row["dtype"], row["l2_norm"])
                layer = layers.setdefault(row["path"], first)
                layer.nan_count += row["nan_count"] or 0
                layer.inf_count += row["inf_count"] or 0
                if row["index"] == 0 and row["min"] is not None:
                    layer.min = min(row["min"], math.inf if layer.min is None else layer.min)
                    layer.max = max(row["max"], -math.inf if layer.max is None else layer.max)
    return layers
