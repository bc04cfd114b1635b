"""Keeps models working whose code reads a layer's `.weight`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opscope.torch_private.dispatcher import plain_tensor_methods
from opscope.torch_private.quantized import map_leaves

_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_meta")
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_DATA = getattr(Tensor, "data").__get__  # noqa: B009
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z].*[^_]_|__(setitem|iadd|isub|imul|itruediv)__")


class LazyWeight(Tensor):
    """A swapped module's `.weight`. Asking what it is like is free; using it dequantises it.

    torch's fused Transformer paths step aside for a tensor with a `__torch_function__`, which is
    what makes them call the swapped modules.
    """

    dequantized: Callable[[], Tensor]

    @staticmethod
    def of(shape: tuple[int, ...], dtype: torch.dtype, values: Callable[[], Tensor]) -> Tensor:
        # NaN, so that code which somehow reads the stand-in itself cannot go unnoticed.
        lazy = torch.full((), torch.nan, dtype=dtype).expand(shape).as_subclass(LazyWeight)
        lazy.dequantized = values
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plain_tensor_methods():
            if func in _DESCRIPTIONS:
                return func(*args, **kwargs or {})
            if func == _DATA:
                return args[0]
            edited = args[0] if args else (kwargs or {}).get("tensor")  # As nn.init passes it.
            if isinstance(edited, LazyWeight) and _IN_PLACE.fullmatch(func.__name__):
                raise RuntimeError(
                    "a quantised layer's weight cannot be changed in place; use load_state_dict, "
                    "or change the original model and tune it again"
                )
            args, kwargs = map_leaves(_dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)


def _dequantized(value: Any) -> Any:
    return value.dequantized().to(value.dtype) if isinstance(value, LazyWeight) else value
