"""The native kernels on ordinary CPU tensors. Every pointer that reaches C is checked here."""

import os

import torch

from opscope.kernels import _native
from opscope.kernels.isa import chosen_isa
from opscope.torch_private import read_only_address

# Address, dtype code, shape and strides. It is valid only while its tensor lives unresized.
Memory = tuple[int, int, tuple[int, ...], tuple[int, ...]]

# The order of `Dtype` in native/block.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float64: 3,
    torch.int64: 4,
    torch.int32: 5,
    torch.int16: 6,
    torch.int8: 7,
    torch.uint8: 8,
    torch.bool: 8,
}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

ISA = chosen_isa()
_NATIVE_CODES = {} if ISA == "torch" else DTYPE_CODES
if _NATIVE_CODES:
    _native.start(ISA)

summarise = _native.summarise
probe = _native.probe
gather = _native.gather


_FIRST_PROCESS = os.getpid()


def thread_count() -> int:
    # OpenMP's threads do not survive a fork, and waiting for them would never end.
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


def memory_of(tensor: torch.Tensor) -> Memory | None:
    """Describe the tensor to the native kernels, or return None if they cannot read it."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.is_neg():
        return None
    code = _NATIVE_CODES.get(tensor.dtype)
    if code is None:
        return None
    try:
        address = read_only_address(tensor)
        memory = address, code, tensor.shape, tensor.stride()
    except RuntimeError:  # Sparse, nested, mkldnn and vmapped tensors lack one of these.
        return None
    # FSDP and offloading free a tensor's storage and leave its shape; its address is then just
    # its offset, and no offset reaches a terabyte.
    if address >> 40 or address > tensor.storage_offset() * tensor.itemsize or not tensor.numel():
        return memory
    return None


def address_of(tensor: torch.Tensor) -> int:
    """Return where a plain tensor starts, on any device, or 0 for any other kind."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    try:
        return read_only_address(tensor)
    except RuntimeError:
        return 0
