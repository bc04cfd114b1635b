"""The likeliest order in which named tensors came about."""

import re
from collections.abc import Sequence
from typing import Any

from opscope.formats.foreign import lineage
from opscope.formats.named.keys import Slot
from opscope.ops.identity import PHASES, OpId

_Span = tuple[str, str | None, str, int | None]


def by_name(slot: Slot) -> tuple[Any, ...]:
    """For files that keep no order. `layers.2` comes before `layers.10`, or after in backward."""
    op = slot.op
    sign = -1 if op.phase == "backward" else 1
    names = (re.split("([0-9]{1,18})", name) for name in op.path.split("."))
    path = [[sign * int(p) if n % 2 else p for n, p in enumerate(parts)] for parts in names]
    return PHASES.index(op.phase), path, op.kernel or "", op.call


def nested(slots: Sequence[Slot]) -> tuple[list[OpId], list[Slot]]:
    """Order one round's ops by their start, and move each op's tensors around its children's."""
    repeated = {_span(slot.op, None) for slot in slots if slot.op.call}
    first: dict[_Span, int] = {}
    last: dict[_Span, int] = {}
    for position, slot in enumerate(slots):
        modules = (slot.op._replace(path=path, kernel=None) for path in lineage(slot.op.path))
        for op in (*modules, slot.op):
            for span in (_span(op, None), _span(op, op.call)):
                first.setdefault(span, position)
                last[span] = position

    def span_of(op: OpId) -> _Span:
        # A repeated module is taken to hold the calls that have its own number.
        return _span(op, op.call if _span(op, None) in repeated else None)

    def start(op: OpId) -> tuple[int, int, int]:
        return first[span_of(op)], 0, _depth(op)

    def moment(slot: Slot) -> tuple[int, int, int, int]:
        if slot.role == "input":
            return *start(slot.op), slot.position
        return last[span_of(slot.op)], 1, -_depth(slot.op), slot.position

    return sorted(dict.fromkeys(slot.op for slot in slots), key=start), sorted(slots, key=moment)


def _span(op: OpId, call: int | None) -> _Span:
    return op.path, op.kernel, op.phase, call


def _depth(op: OpId) -> int:
    return len(lineage(op.path)) + (op.kernel is not None)
