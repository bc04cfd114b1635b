"""The native kernels on ordinary CPU tensors. `memory_of` checks a tensor for the others."""

import os

import torch

from opscope.kernels import _native
from opscope.kernels.buffers import NATIVE_DTYPES
from opscope.kernels.isa import chosen_isa
from opscope.torch_private.memory import read_only_address

# Address, dtype code, shape and strides. It is valid only while its tensor lives unresized.
Memory = tuple[int, int, tuple[int, ...], tuple[int, ...]]

DTYPE_CODES = {getattr(torch, name): code for name, (code, _) in NATIVE_DTYPES.items()}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

ISA = chosen_isa()
if ISA != "torch":
    _native.use_isa(ISA)
_native.meet_torch(PLAIN_TYPES, {} if ISA == "torch" else DTYPE_CODES, read_only_address)

memory_of = _native.memory_of
summarise = _native.summarise
probe = _native.probe
gather = _native.gather
split_arguments = _native.split_arguments
append_rows = _native.append_rows

_FIRST_PROCESS = os.getpid()


def thread_count() -> int:
    # OpenMP's threads do not survive a fork, and waiting for them would never end.
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


def address_of(tensor: torch.Tensor) -> int:
    """Return where a plain tensor starts, on any device, or 0 for any other kind."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    try:
        return read_only_address(tensor)
    except RuntimeError:
        return 0
