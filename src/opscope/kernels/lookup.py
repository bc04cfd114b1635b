"""Rows of a quantised table, as floats."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opscope.kernels import _native
from opscope.kernels.linear_spec import LinearSpec
from opscope.kernels.quantizing import dequantize_weights
from opscope.kernels.strided import ISA
from opscope.torch_private.memory import read_only_address
from opscope.torch_private.quantized import is_intercepted


class Lookup:
    """Once a model's weights have flushed the caches, one native call is far cheaper than 4 ops."""

    def __init__(self, spec: LinearSpec) -> None:
        spec.check()
        self.spec = spec
        rows, self._width = spec.weights.shape
        self._sizes = rows, self._width, spec.group_size if spec.has_group_scales else self._width
        self._parts = None
        if spec.scales is not None and ISA != "torch":
            # Views of our own, whose shapes no holder of a state_dict can change.
            self._parts = spec.weights.contiguous().detach(), spec.scales.contiguous().detach()
        self.backend = "torch" if self._parts is None else "native"

    def __call__(self, ids: Tensor) -> Tensor:
        is_plain = type(ids) is Tensor and ids.dtype is torch.int64 and ids.is_cpu
        if self._parts is None or not is_plain or is_intercepted():
            return self._in_torch(ids)
        ids, (codes, scales) = ids.contiguous(), self._parts
        out = scales.new_empty((*ids.shape, self._width))
        table = read_only_address(codes), read_only_address(scales), *self._sizes
        _native.int8.look_up(*table, read_only_address(ids), ids.numel(), out.data_ptr())
        return out

    def _in_torch(self, ids: Tensor) -> Tensor:
        spec = self.spec
        rows = functional.embedding(ids, spec.weights)
        if spec.scales is None:
            return rows
        return dequantize_weights(rows, functional.embedding(ids, spec.scales), spec.group_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.spec,)
