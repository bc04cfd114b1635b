"""Stands in for `nn.Linear` and for Hugging Face's `Conv1D`, whose weight is the transpose."""

from typing import Any

import torch
from torch import Tensor, nn

from opscope.int8.lazy_weight import LazyWeight
from opscope.int8.module import QuantizedModule, Tensors, sole_argument
from opscope.int8.weights import as_spec, as_tensors
from opscope.kernels.backends import linear_product
from opscope.kernels.linear_spec import LinearSpec
from opscope.ops.choice import Choice


def is_conv1d(cls: type) -> bool:
    """By name, since transformers may not be installed and takes seconds to import."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def weight_rows(module: Any) -> Tensor:
    """Return a float linear layer's weight as [outputs, inputs]."""
    weight: Tensor = module.weight.detach()
    return weight if isinstance(module, nn.Linear) else weight.T


class QuantizedLinear(QuantizedModule):
    def __init__(self, original: Any, choice: Choice, tensors: Tensors) -> None:
        super().__init__(original, choice)
        self.out_features, self.in_features = weight_rows(original).shape
        self.is_transposed = not isinstance(original, nn.Linear)
        self.has_bias = original.bias is not None
        self.adopt(tensors)

    def forward(self, input: Tensor | None = None, **named: Tensor) -> Tensor:
        return self.product(sole_argument(input, named))

    def adopt(self, tensors: Tensors) -> None:
        shape = self.out_features, self.in_features
        self.product = linear_product(as_spec(tensors, self.choice, shape, self.has_bias))
        self._bias = tensors.get("bias")

    def tensors(self) -> dict[str, Tensor]:
        return as_tensors(self.product.spec())

    @property
    def backend(self) -> str:
        return self.product.backend

    @property
    def weight(self) -> Tensor:
        shape = self.out_features, self.in_features
        return LazyWeight.of(
            shape[::-1] if self.is_transposed else shape, self.like.dtype, self._float_weight
        )

    def _float_weight(self) -> Tensor:
        rows = self.product.spec().float_weights()
        return rows.T.contiguous() if self.is_transposed else rows

    @property
    def bias(self) -> Tensor | None:
        return None if self._bias is None else self._bias.to(self.like.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.has_bias}, {super().extra_repr()}"


def native_handle(module: Any) -> object | None:
    """Return the capsule of native/int8/capsule.h, or None if this CPU has no kernels of ours.

    For a float layer this packs a copy of its weights.
    """
    if isinstance(module, QuantizedLinear):
        return module.product.handle
    bias = None if module.bias is None else module.bias.detach().to(torch.float32)
    rows = weight_rows(module)
    if rows.dtype is torch.bfloat16:
        return linear_product(LinearSpec("bf16", rows, bias)).handle
    return linear_product(LinearSpec("fp32", rows.float(), bias)).handle
