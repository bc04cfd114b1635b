"""Applies `only` to a tape. Every kernel is timed regardless, as that costs less than asking."""

from collections.abc import Sequence

import numpy as np

from opscope.ops.dispatch import kernel_op
from opscope.ops.op import Op
from opscope.ops.selection import Selection
from opscope.ops.selector import Selector
from opscope.ops.unit import Unit
from opscope.timing.pytorch.outside import OPTIMIZER, OUTSIDE, is_outside
from opscope.timing.pytorch.rows import Mask, Sheet


class _BeyondTheModel(Selector):
    """Its `path` is `(optimizer)` or `(outside)`, which are layers but no modules."""

    def matches_place(self, unit: Unit, kernel: str | None) -> bool:
        return (self.path, self.kernel) == (unit.type_name, kernel)


def is_beyond(selector: Selector) -> bool:
    return selector.path in (OPTIMIZER, OUTSIDE)


class Chooser:
    """A module's name takes every kernel inside it."""

    def __init__(self, selectors: Sequence[Selector]) -> None:
        self.selectors = selectors
        placed = [_BeyondTheModel(**vars(s)) if is_beyond(s) else s for s in selectors]
        self.selection = Selection(placed, "kernel", with_children=True)
        self._uses_ids = any(selector.id is not None for selector in selectors)

    def mask(self, sheet: Sheet, units: list[Unit], names: list[str | None]) -> Mask | None:
        """Return None for all."""
        if not self.selectors:
            return None
        pairs, positions = np.unique(sheet.place * len(names) + sheet.kernel, return_inverse=True)
        places = (divmod(pair, len(names)) for pair in pairs.tolist())
        # An id counts all the kernels of a module, so none may be passed over.
        may_take = self.selection.may_take
        possible = [self._uses_ids or may_take(units[u], names[k]) for u, k in places]
        keep = np.array(possible)[positions]
        for index in np.flatnonzero(keep).tolist():
            op, name = sheet.holder(index), names[sheet.kernel[index]]
            keep[index] = self._takes(op, name, int(sheet.call[index]))
        return keep

    def _takes(self, op: Op, kernel: str | None, call: int) -> bool:
        if kernel is not None:
            if self._uses_ids and not is_outside(op.unit):
                op = kernel_op(op, kernel)
                op.call = call
            else:
                op = Op(op.round, op.unit, op.phase, call, op.execution, op, kernel, -1)
        return self.selection.takes(op)
