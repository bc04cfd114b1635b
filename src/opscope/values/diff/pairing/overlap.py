"""Lays one round's tokens over another's: padded on unpadded, a decoding step on a full forward."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from opscope.values.diff.pairing.tokens import DECODER, MAIN, Stream, Streams
from opscope.values.diff.pairs import Pair, Placement
from opscope.values.diff.rows import Shape


class _Shared:
    """The tokens of one stream that both rounds have, as batch rows and slots on each side."""

    def __init__(self, ours: Stream, theirs: Stream, rows: Mapping[int, int]) -> None:
        found = [np.empty((4, 0), int)]
        for row, other in rows.items():
            mine, others = ours.positions[row], theirs.positions[other]
            common, slots, other_slots = np.intersect1d(mine, others, return_indices=True)
            same_rows = np.full_like(slots, row), np.full_like(slots, other)
            found.append(np.stack([same_rows[0], slots, same_rows[1], other_slots])[:, common >= 0])
        self._table = np.concatenate(found, axis=1)
        self._sizes = ours.positions.shape, theirs.positions.shape
        self.count = self._table.shape[1]
        lengths = ours.lengths(), theirs.lengths()
        self.ends_together = all(lengths[0][a] == lengths[1][b] for a, b in rows.items())
        self.same_layout = all(a == b for a, b in rows.items()) and np.array_equal(
            ours.positions, theirs.positions
        )

    def place(self, ours: Shape, theirs: Shape) -> Placement | None:
        if len(ours) != len(theirs) or not ours:
            return None
        rows, slots, other_rows, other_slots = self._table
        (batch, length), (other_batch, other_length) = self._sizes
        firsts = ours[0], theirs[0]
        # T5's relative positions are queries by keys, and the queries may number as the batch does.
        is_square = firsts == (length, other_length)
        is_square &= firsts not in ((batch, other_batch), (1, 1))
        # Four axes are usually batch, head, token and channel.
        for axis in (2, 1) if len(ours) == 4 else range(1, min(len(ours), 3)):
            if (
                (ours[axis], theirs[axis]) == (length, other_length)
                and ours[0] in (1, batch)
                and theirs[0] in (1, other_batch)
                and _without(ours, axis) == _without(theirs, axis)
                and not is_square
            ):
                between = [slice(None)] * (axis - 1)
                return self._placement(
                    (rows % ours[0], *between, slots),
                    (other_rows % theirs[0], *between, other_slots),
                )
        if firsts == (batch * length, other_batch * other_length) and (
            ours[1:] == theirs[1:] and (len(ours) > 1 or length > 1)
        ):
            return self._placement(
                (rows * length + slots,), (other_rows * other_length + other_slots,)
            )
        return self._place_last(ours, theirs)

    def _placement(self, ours: tuple[object, ...], theirs: tuple[object, ...]) -> Placement:
        shift = self._table[3] - self._table[1]
        return Placement(
            ours, theirs, same_layout=self.same_layout, shift=shift if shift.any() else None
        )

    def _place_last(self, ours: Shape, theirs: Shape) -> Placement | None:
        """`generate()` computes logits for the last slot alone."""
        if len(ours) != 3 or ours[2] != theirs[2] or (ours[1] == theirs[1] and self.same_layout):
            return None
        table = self._table.copy()
        for side, (shape, (batch, length)) in enumerate(
            zip((ours, theirs), self._sizes, strict=True)
        ):
            if shape[0] != batch or shape[1] not in (1, length):
                return None
            if shape[1] < length:
                table = table[:, table[2 * side + 1] == length - 1]
                table[2 * side + 1] = 0
        return Placement(tuple(table[:2]), tuple(table[2:])) if table.size else None


def _without(shape: Shape, axis: int) -> Shape:
    return shape[1:axis] + shape[axis + 1 :]


class Overlap:
    """`rows` says which row of the candidate's batch holds each sequence of the reference's."""

    def __init__(self, ours: Streams, theirs: Streams, rows: Mapping[int, int]) -> None:
        self._rows = rows
        self._shared = {n: _Shared(ours[n], theirs[n], rows) for n in ours if n in theirs}
        leading = DECODER if DECODER in self._shared else next(iter(self._shared))
        self._leading = self._shared[leading]
        self._batches = len(ours[leading].positions), len(theirs[leading].positions)
        self.count = self._leading.count
        self._known: dict[object, Placement | Literal["whole"] | None] = {}

    def place(self, pair: Pair) -> Placement | Literal["whole"] | None:
        """Return None if no part of the two tensors is known to correspond."""
        row = pair.reference
        argument = row.argument or ""
        is_encoders = (
            "encoder" in row.op.path
            or argument.startswith(("encoder", "key_value"))
            or (row.op.parent is None and row.role == "input" and DECODER not in argument)
        )
        key = pair.shape, pair.candidate.shape or (), is_encoders
        if key not in self._known:
            self._known[key] = self._place(*key)
        return self._known[key]

    def _place(
        self, ours: Shape, theirs: Shape, is_encoders: bool
    ) -> Placement | Literal["whole"] | None:
        for name in (MAIN, DECODER) if is_encoders else (DECODER, MAIN):
            if name in self._shared and (placement := self._shared[name].place(ours, theirs)):
                return placement
        if self._leading.same_layout and ours == theirs:
            return "whole"
        # What is left has a row per sequence, as a pooled output has. With more axes, or before
        # the sequences end, tokens would be hidden in it.
        is_pooled = len(ours) in (1, 2) and ours[1:] == theirs[1:] and self._leading.ends_together
        if is_pooled and (ours[0], theirs[0]) == self._batches:
            return Placement((list(self._rows),), (list(self._rows.values()),))
        return None
