"""How far a tensor's largest value stands above its ordinary ones."""

import math

import torch
from torch import Tensor

from opscope.kernels.strided import PLAIN_TYPES

# The median of a larger tensor is that of this many values, drawn at random.
_SAMPLE = 1 << 14


def outlier_ratio(tensor: Tensor) -> float | None:
    """Divide the largest magnitude by the median one. Zeros, masks, NaN and Inf do not count."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_meta or not tensor.is_floating_point():
        return None
    if not tensor.numel() or tensor.element_size() == 1:
        return None
    sizes = tensor.detach().abs().flatten()
    mask = torch.finfo(tensor.dtype).max
    if not sizes.max() < mask:
        sizes = sizes.where(sizes < mask, 0)
    peak = float(sizes.max())
    if len(sizes) > _SAMPLE:
        chosen = torch.randint(len(sizes), (_SAMPLE,), generator=torch.Generator().manual_seed(0))
        sizes = sizes[chosen.to(sizes.device)]
    sizes = sizes[sizes > 0]
    ratio = peak / float(sizes.median()) if len(sizes) else math.nan
    return ratio if math.isfinite(ratio) else None
