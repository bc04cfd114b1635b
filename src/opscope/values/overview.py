"""What a run holds, in brief."""

from dataclasses import dataclass
from pathlib import Path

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
