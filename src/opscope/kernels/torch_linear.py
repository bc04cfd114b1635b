"""The linear layer of native/int8/ in torch ops, for CPUs that have no kernels of ours."""

import torch
from torch import Tensor
from torch.nn import functional

from opscope.kernels.linear_spec import LONGEST_SUM, LinearSpec
from opscope.kernels.product import LinearProduct
from opscope.kernels.quantizing import (
    MIDDLE,
    Coded,
    dequantize_weights,
    grouped,
    quantize_inputs,
    quantize_twice,
)
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.quantized import has_vnni, int8_matmul

# A sum of this many products of 128 by 127 is a whole number that a float32 holds.
_LONGEST_FLOAT_SUM = 1024


class TorchLinear(LinearProduct):
    backend = "torch"

    def __init__(self, spec: LinearSpec) -> None:
        super().__init__(spec)
        self._spec = spec
        self._sums_integers = not spec.has_groups and 1 < self.inputs <= LONGEST_SUM
        if spec.scales is not None:
            self._weight_sums = spec.weights.sum(1, dtype=torch.int32)

    def spec(self) -> LinearSpec:
        return self._spec

    def compute(self, x: Tensor) -> Tensor:
        shape, spec = self.output_shape(x), self._spec
        with unobserved():
            if not x.numel():
                return x.new_empty(shape)
            rows = x.reshape(-1, self.inputs)
            if spec.scales is None:
                out = functional.linear(rows.to(spec.weights.dtype), spec.weights).float()
            else:
                out = self._multiply(code_rows(rows, spec), spec.scales)
            if spec.bias is not None:
                out += spec.bias
            return (out.relu_() if spec.relu else out).view(shape)

    def _multiply(self, parts: tuple[Coded, ...], scales: Tensor) -> Tensor:
        weights = self._spec.weights
        if not self._sums_integers:
            values = torch.stack([part.values() for part in parts]).sum(0).flatten(1)
            weights = dequantize_weights(weights, scales, self._spec.group_size)
            return functional.linear(values[:, : self.inputs], weights)
        products = []
        for codes, scale, zero_point in parts:
            sums = _integer_product(codes - MIDDLE, weights)
            sums.addcmul_((MIDDLE - zero_point).int(), self._weight_sums)
            products.append(sums * scale)
        return sum(products[1:], products[0]).mul_(scales.T)


def _integer_product(codes: Tensor, weights: Tensor) -> Tensor:
    """Multiply whole floats by the transpose of int8 weights, exactly, to int32."""
    if has_vnni():
        return int8_matmul(codes.to(torch.int8).contiguous(), weights.T)
    # Elsewhere torch's integer product is a scalar loop, many times slower than its float one.
    pairs = zip(*(t.split(_LONGEST_FLOAT_SUM, 1) for t in (codes, weights)), strict=True)
    first, *rest = (functional.linear(a, b.float()).int() for a, b in pairs)
    return sum(rest, first)


def code_rows(rows: Tensor, spec: LinearSpec) -> tuple[Coded, ...]:
    """Quantise an input as the spec says. The values are the sum of the parts."""
    if spec.smoothing is not None:
        rows = rows * spec.smoothing
    if spec.precision == "weight_only":
        return quantize_twice(rows)
    if spec.ranging == "per_group":
        rows = grouped(rows, spec.group_size)
    return (quantize_inputs(rows, symmetric=spec.symmetric, bounds=shared_bounds(rows, spec)),)


def shared_bounds(x: Tensor, spec: LinearSpec) -> tuple[Tensor, Tensor] | None:
    """Return the range of the one scale that serves the whole input, if there is just one."""
    if spec.ranging == "fixed":
        return x.new_tensor(spec.input_range[0]), x.new_tensor(spec.input_range[1])
    return (x.min(), x.max()) if spec.ranging == "per_tensor" else None
