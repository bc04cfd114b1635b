"""A 2-D float tensor as the native loops over matrices read it: as rows that lie in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from opscope.kernels import strided
from opscope.torch_private.dispatcher import unobserved

# Less than this is done in the time that waking a thread can take.
_PARALLEL_COUNT = 1 << 16


class NativeMatrix(NamedTuple):
    # Address, dtype code, rows, columns and bytes from row to row, as `Matrix` in numbers/cast.h.
    memory: tuple[int, int, int, int, int]
    # Whether those rows are the tensor's columns.
    is_transposed: bool
    # Keeps the memory alive.
    owner: Tensor

    def in_memory(self, pair: tuple[int, int]) -> tuple[int, int]:
        """Turn a pair for the tensor's two dimensions into one for rows and columns in memory."""
        return (pair[1], pair[0]) if self.is_transposed else pair


def native_matrix(matrix: Tensor, transposed: bool | None = None) -> NativeMatrix | None:
    """Describe a non-empty tensor, or a float32 copy that has such rows; None if it is not ours.

    `transposed` says which way the rows must lie.
    """
    if found := _in_place(matrix, transposed):
        return found
    if strided.ISA == "torch" or not matrix.is_cpu:
        return None
    with unobserved():
        rows = (matrix.t() if transposed else matrix).resolve_neg().float().contiguous()
        return _in_place(rows.t() if transposed else rows, bool(transposed))


def threads_for(count: int) -> int:
    return strided.thread_count() if count >= _PARALLEL_COUNT else 1


def _in_place(matrix: Tensor, transposed: bool | None) -> NativeMatrix | None:
    memory = strided.memory_of(matrix)
    if memory is None or matrix.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    address, dtype, shape, strides = memory
    for is_transposed in (False, True) if transposed is None else (transposed,):
        outer, inner = (1, 0) if is_transposed else (0, 1)
        if strides[inner] == 1 or shape[inner] == 1:
            rows = address, dtype, shape[outer], shape[inner], strides[outer] * matrix.itemsize
            return NativeMatrix(rows, is_transposed, matrix)
    return None
