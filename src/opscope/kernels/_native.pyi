from collections.abc import Callable
from typing import Any

_Dims = tuple[int, ...]
_Keyed = list[tuple[Any, Any]]

def summarise(
    address: int,
    dtype: int,
    shape: _Dims,
    strides: _Dims,
    threads: int,
    seen: dict[int, bytes] | None,
    /,
) -> bytes:
    """Return one SUMMARY record. Values already in `seen` cost only a pass for their checksum."""

def peak(
    address: int, dtype: int, shape: _Dims, strides: _Dims, threads: int, /
) -> tuple[float, int]:
    """Return a float tensor's largest finite magnitude, and the flags of kernels/peaks.py."""

def probe(address: int, dtype: int, shape: _Dims, strides: _Dims, /) -> int:
    """Hash about 16 values spread over the tensor."""

def gather(address: int, dtype: int, shape: _Dims, strides: _Dims, /) -> bytes:
    """Copy the values in row-major order."""

def isas() -> list[str]:
    """List the instruction sets that this CPU can run, fastest first."""

def use_isa(isa: str, /) -> None:
    """Choose among `isas()`."""

def meet_torch(
    plain_types: tuple[type, type], dtype_codes: dict[Any, int], address: Callable[[Any], int], /
) -> None:
    """Say what a tensor is, for the three functions below, and look for torch's OpenMP runtime."""

def memory_of(tensor: Any, /) -> tuple[int, int, _Dims, _Dims] | None:
    """Check that the kernels can read a tensor, and return their first four arguments."""

def split_arguments(
    names: tuple[str, ...], values: tuple[Any, ...], scalar_types: frozenset[Any], /
) -> tuple[_Keyed, _Keyed] | None:
    """Sort values into tensors and scalars (lists of ints too); None if any is something else."""

def append_rows(tape: tuple[Any, ...], op: int, role: str, tensors: _Keyed, /) -> None:
    """Read each tensor and add its row to the tape; see `Tape` in values/reading.py."""
