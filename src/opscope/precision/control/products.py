"""Catches a module's products with its weights, whichever function it makes them with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opscope.precision.control.linears import Layer
from opscope.torch_private.functions import GROUPED_MM, attention_seen_inside
from opscope.torch_private.memory import base_of, has_no_values


class Product(NamedTuple):
    """`activation @ weight.T + bias`, or with `weight` transposed already."""

    activation: Tensor
    weight: Tensor
    bias: Tensor | None = None
    is_transposed: bool = True
    # For a stack of weights: where the rows of each one end.
    offsets: Tensor | None = None


# It is given the layer, the slice of its weight, and the call that the module asked for.
Multiply = Callable[[Layer, str, Product, Callable[[], Tensor]], Tensor]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product:
    return Product(input, weight, bias, is_transposed=False)


def _matmul(input: Tensor, other: Tensor) -> Product:
    return Product(input, other)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Product | None:
    return Product(mat1, mat2, input) if input.dim() == 1 else None


def _grouped(input: Tensor, mat2: Tensor, offs: Tensor, **others: Any) -> Product | None:
    is_plain = input.dim() == 2 and all(value is None for value in others.values())
    return Product(input, mat2, offsets=offs) if is_plain else None


_MATMULS = (torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)
_READERS: dict[Any, Callable[..., Product | None]] = {
    nn.functional.linear: _linear,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    GROUPED_MM: _grouped,
}
_READERS |= dict.fromkeys(_MATMULS, _matmul)


class Unfused(TorchFunctionMode):
    """Does nothing, but torch takes no fused path while any such mode is active."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **kwargs or {})


class Products(TorchFunctionMode):
    """Active for one call of a module."""

    def __init__(self, layers: Sequence[Layer], multiply: Multiply) -> None:
        super().__init__()
        self._layers, self._multiply = layers, multiply
        self._had_gradients = torch.is_grad_enabled()
        self.caught = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = partial(function, *args, **kwargs or {})
        if function is nn.functional.multi_head_attention_forward:
            with self:
                return attention_seen_inside(*args, **kwargs or {})
        # With gradients gone, this is some autograd function's forward, and its backward is hidden.
        if function not in _READERS or self._had_gradients != torch.is_grad_enabled():
            return call()
        try:
            product = _READERS[function](*args, **kwargs or {})
        except TypeError:  # It has `out`, `alpha` or the like.
            return call()
        if product is not None and _is_ordinary(product):
            for layer in self._layers:
                if (part := _part_of(layer, product)) is not None:
                    self.caught += 1
                    return self._multiply(layer, part, product, call)
        return call()


def _is_ordinary(product: Product) -> bool:
    activation, weight = product.activation, product.weight
    return (
        isinstance(activation, Tensor)
        and isinstance(weight, Tensor)
        and weight.dim() == (2 if product.offsets is None else 3)
        and activation.is_floating_point()
        and activation.layout == weight.layout == torch.strided
        and not activation.is_nested
        and not has_no_values(activation)
    )


def _part_of(layer: Layer, product: Product) -> str | None:
    """Return which slice of the layer's weight this is, or None if it is another tensor."""
    operand, weight = product.weight, layer.current_weight()
    if weight is None:  # It is computed, or handed to the module in each call.
        return "" if layer.weight == "weight" else None
    if _origin(operand) is _origin(weight):
        return "" if operand.numel() == weight.numel() else part_name(operand, weight)
    # It may have been cast, masked or normalised on the way.
    is_derived = not isinstance(_origin(operand), nn.Parameter)
    return "" if is_derived and sorted(operand.shape) == sorted(weight.shape) else None


def part_name(part: Tensor, whole: Tensor) -> str:
    return f"{part.storage_offset() - whole.storage_offset()}+{part.numel()}"


def _origin(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base
