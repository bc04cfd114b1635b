"""A float tensor's largest magnitude, and whether it has NaN or Inf: far cheaper than a summary."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opscope.kernels import _native
from opscope.kernels.dense import as_numbers
from opscope.kernels.strided import memory_of, thread_count
from opscope.torch_private.dispatcher import unobserved

# As in native/peak.h. A NaN may hide infinities.
NAN, POS_INF, NEG_INF = 1, 2, 4

# Less than this is read in a tenth of a millisecond, which waking a thread can exceed.
_PARALLEL_BYTES = 4 << 20

# The largest finite magnitude, and the flags above.
Peak = tuple[float, int]


def peak_of(tensor: Tensor) -> Peak | Tensor:
    """Read a plain, non-empty float tensor. A device answers later: pass its tensor to `fetch`."""
    memory = memory_of(tensor)
    if memory is None:
        with unobserved():
            numbers = as_numbers(tensor.resolve_conj().resolve_neg())
            if (memory := memory_of(numbers)) is None:
                return torch.stack(torch.aminmax(numbers)).double()
    return _native.peak(*memory, thread_count() if tensor.nbytes >= _PARALLEL_BYTES else 1)


def fetch(bounds: Sequence[Tensor]) -> list[Peak]:
    """Wait, once for each device. Beside an infinity, the peak covers only the other sign."""
    found = {}
    with unobserved():
        for device in {pair.device for pair in bounds}:
            pairs = [pair for pair in bounds if pair.device == device]
            found[device] = iter(torch.stack(pairs).tolist())
    return [_from_bounds(*next(found[pair.device])) for pair in bounds]


def _from_bounds(low: float, high: float) -> Peak:
    peak = max((abs(bound) for bound in (low, high) if math.isfinite(bound)), default=0.0)
    infinities = POS_INF * (high == math.inf) | NEG_INF * (low == -math.inf)
    return peak, NAN if math.isnan(high) else infinities
