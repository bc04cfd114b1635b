"""A float tensor's bounds, mean and spread: a summary without its checksum and sketch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opscope.kernels import _native, strided
from opscope.kernels.blocks import WITHIN, as_blocks
from opscope.kernels.dense import as_numbers
from opscope.kernels.matrices import native_matrix, threads_for
from opscope.torch_private.dispatcher import unobserved

# Values at a time: bounds the float64 temporaries.
_SLAB = 1 << 24


def moments(tensor: Tensor) -> Sequence[float | Tensor]:
    """Read a non-empty float tensor for the fields of `Moments` in native/moments.h."""
    memory = strided.memory_of(tensor) if tensor.is_floating_point() else None
    if memory is None:
        with unobserved():
            numbers = as_numbers(tensor.resolve_neg())
            numbers = numbers if numbers.is_floating_point() else numbers.double()
            if (memory := strided.memory_of(numbers)) is None:
                found = _moments_in_torch(numbers)
                return found.tolist() if numbers.is_cpu else found.unbind()
    return _native.numbers.moments(*memory, threads_for(tensor.numel()))


def _moments_in_torch(tensor: Tensor) -> Tensor:
    slabs = tensor.reshape(-1).split(_SLAB)
    mean = torch.stack([slab.sum(dtype=torch.float64) for slab in slabs]).sum() / tensor.numel()

    def sums_and_least(slab: Tensor) -> Tensor:
        exact = slab.double()
        sizes = exact.abs()
        sums = (exact - mean).square().sum(), sizes.sum(), sizes.square().sum()
        return torch.stack([*sums, _least_nonzero(sizes).amin()])

    parts = torch.stack([sums_and_least(slab) for slab in slabs])
    bounds = torch.stack([tensor.amin(), tensor.amax()]).double()
    return torch.cat([bounds, mean[None], parts[:, :3].sum(0), parts[:, 3:].amin(0)])


def widest_range(matrix: Tensor, block: tuple[int, int]) -> float | Tensor:
    """Return the greatest log2(amax / least nonzero magnitude) of a non-empty matrix's blocks."""
    if matrix.dtype != torch.float64 and (rows := native_matrix(matrix)):
        threads = threads_for(matrix.numel())
        return math.log2(_native.numbers.widest_ratio(rows.memory, rows.in_memory(block), threads))
    with unobserved():
        numbers = as_numbers(matrix.resolve_neg())
        found = _widest_range_in_torch(numbers, block)
        return found.item() if numbers.is_cpu else found


def _widest_range_in_torch(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    sizes = as_blocks(matrix.abs(), block)
    amax, least = sizes.amax(WITHIN).double(), _least_nonzero(sizes).amin(WITHIN).double()
    return (amax.log2() - least.log2()).where(amax != 0, 0).amax()


def _least_nonzero(sizes: Tensor) -> Tensor:
    return sizes.where(sizes > 0, math.inf)
