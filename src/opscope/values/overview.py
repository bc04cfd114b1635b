"""What a run holds, in brief."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from opscope.ops.identity import OpId
from opscope.store.folder import size_of_run
from opscope.store.run import RunFolder
from opscope.values.listing import namer_of, op_id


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
            first = earliest_stray(batch, first)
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


def stray_counts(rows: pa.Table | pa.RecordBatch) -> pa.Array:
    """Count each tensor's NaN and +Inf."""
    not_finite = pc.add(rows["nan_count"], rows["inf_count"])
    return pc.subtract(not_finite, rows["neg_inf_count"].fill_null(0))


def earliest_stray(rows: pa.Table | pa.RecordBatch, so_far: OpId | None) -> OpId | None:
    """Ranks are read in turn, so a later row may be of an earlier round."""
    is_stray = pc.and_(pc.greater(stray_counts(rows), 0), pc.equal(rows["role"], "output"))
    found = map(op_id, rows.filter(is_stray).sort_by("round")[:1].to_pylist())
    return min([so_far, *found] if so_far else found, key=lambda op: op.round, default=None)
