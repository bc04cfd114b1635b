"""What a kernel's result can be told from its inputs' peaks, without touching its memory."""

import math
import operator
from collections.abc import Callable

import torch

from opscope.values.nan.events import Event, Operand
from opscope.values.nan.ledger import Ledger

_BY_NUMBER: dict[str | None, Callable[[float, float], float]] = {
    f"aten.{name}{suffix}": function
    for name, function in (("mul", operator.mul), ("div", operator.truediv), ("add", operator.add))
    for suffix in ("", "_")
}
_WORTH_SKIPPING_BYTES = 1 << 20


def cannot_overflow(event: Event, written: list[Operand], ledger: Ledger) -> bool:
    """For a tame kernel: no result exceeds the product of (1 + |operand|)."""
    peaks: dict[str, float] = {}
    for operand in event.inputs:
        if operand.is_float:
            peak = ledger.finite_peak(operand)
        else:
            peak = 1.0 if operand.values.dtype == torch.bool else 2.0**63
        if peak is None:
            return False
        peaks[operand.argument] = max(peak, peaks.get(operand.argument, 0.0))
    factors = (*peaks.values(), max(map(abs, event.numbers), default=0))
    bound = math.prod(1 + factor for factor in factors)
    return not event.has_non_finite_scalar and all(_fits(bound, o) for o in written if o.is_float)


def foreseen_peak(event: Event, ledger: Ledger) -> float | None:
    """Work out the peak of a large tensor times a number, or the like: half of an Adam step."""
    function = _BY_NUMBER.get(event.op.kernel)
    if function is None or event.is_training or len(event.inputs) != 1 or len(event.scalars) != 1:
        return None
    operand, number = event.inputs[0], event.scalars[0][1]
    if operand.values.nbytes < _WORTH_SKIPPING_BYTES or not isinstance(number, int | float):
        return None
    peak = ledger.finite_peak(operand)
    # A tiny divisor may round to zero in the kernel.
    if peak is None or not 1e-30 < abs(number) < 1e30:
        return None
    peak = function(peak, abs(number))
    return peak if _fits(max(peak, abs(number)), event.outputs[0]) else None


def _fits(size: float, output: Operand) -> bool:
    return size < torch.finfo(output.values.dtype).max / 2
