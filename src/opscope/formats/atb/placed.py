"""One commit's ops and tensors, with the places that they get in the tree."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.formats.atb.layout import Row, Slot
from opscope.formats.atb.places import Place


@dataclass(eq=False, slots=True)
class PlacedOp:
    row: Row
    position: int  # in its batch
    process: str
    place: Place
    # Weights follow the inputs.
    inputs: list[Row] = field(default_factory=list)
    outputs: list[Row] = field(default_factory=list)

    @property
    def is_loose_kernel(self) -> bool:
        """Say whether this is a kernel that ran above the layers."""
        return self.row["kernel"] is not None and "_" not in self.place.id


class PlacedTensor(NamedTuple):
    row: Row
    position: int  # in its batch
    op: PlacedOp
    slot: Slot

    @property
    def is_empty(self) -> bool:
        return not math.prod(self.row["shape"] or ())


def place_tensors(ops: dict[int, PlacedOp], rows: list[Row]) -> list[PlacedTensor]:
    """Number the tensors of these ops, and return them in the order in which they were seen."""
    first_weight: dict[int, int] = {}
    for row in rows:
        if row["role"] == "input":
            first_weight[row["op"]] = max(first_weight.get(row["op"], 0), row["index"] + 1)

    tensors = []
    for position, row in enumerate(rows):
        op = ops.get(row["op"])
        if op is None:
            continue
        side = "output" if row["role"] == "output" else "input"
        offset = first_weight.get(row["op"], 0) if row["role"] == "parameter" else 0
        (op.outputs if side == "output" else op.inputs).append(row)
        slot = Slot(op.place.folder, side, offset + row["index"])
        tensors.append(PlacedTensor(row, position, op, slot))
    return tensors
