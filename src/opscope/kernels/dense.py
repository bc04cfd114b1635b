"""Turns any kind of tensor into a plain strided one. Call these inside `unobserved()`."""

import torch
from torch import Tensor

from opscope.kernels.strided import DTYPE_CODES, PLAIN_TYPES
from opscope.torch_private.memory import (
    has_no_values,
    local_shard,
    read_only_address,
    without_functorch,
)

# A larger sparse tensor is read as its stored values alone.
MAX_DENSIFIED = 1 << 26


def densify(tensor: Tensor) -> tuple[Tensor | None, str | None]:
    """Return the values, or None if there are none, and a note on what kind of tensor it was."""
    tensor = without_functorch(tensor)
    if (shard := local_shard(tensor)) is not None:
        placements = getattr(tensor, "placements", None)
        dense, note = densify(shard)
        if placements is None:
            return dense, note
        return dense, f"shard of {list(tensor.shape)}: {', '.join(map(repr, placements))}"
    if has_no_values(tensor):
        return None, "meta"
    if tensor.is_nested:
        return _unnest(tensor), "nested, its parts joined"
    if tensor.is_quantized:
        return tensor.dequantize(), f"dequantised {str(tensor.dtype).removeprefix('torch.')}"
    if tensor.is_mkldnn:
        return tensor.to_dense(), None
    if tensor.layout != torch.strided:
        if tensor.numel() <= MAX_DENSIFIED:
            return tensor.to_dense(), "sparse"
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        return values, f"stored values of sparse {list(tensor.shape)}"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None, f"opaque {type(tensor).__name__}"
    if type(tensor) not in PLAIN_TYPES:
        tensor = tensor.as_subclass(Tensor)
    if tensor.numel() and (not read_only_address(tensor) or not tensor.untyped_storage().nbytes()):
        return None, "no storage"
    return tensor.detach().resolve_conj().resolve_neg(), None


def _unnest(tensor: Tensor) -> Tensor:
    parts = tensor.unbind()
    if all(part.dim() and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return torch.cat([part.reshape(-1) for part in parts])


def as_numbers(dense: Tensor) -> Tensor:
    """Convert, exactly, to a dtype and a device that can be summarised."""
    if dense.is_complex():
        dense = torch.view_as_real(dense)
    if dense.is_mps:  # It has no float64.
        dense = dense.cpu()
    if dense.dtype in DTYPE_CODES:
        return dense
    return dense.float() if dense.is_floating_point() else dense.double()


def as_bytes(dense: Tensor) -> Tensor:
    """Copy the values, in row-major order, to a new uint8 tensor on the same device."""
    copy = torch.empty(dense.shape, dtype=dense.dtype, device=dense.device).copy_(dense)
    return copy.view(-1).view(torch.uint8)
