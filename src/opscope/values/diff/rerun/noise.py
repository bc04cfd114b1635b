"""Reruns kernels with rounding errors drawn at random, to see what rounding can do to a result.

This is Monte Carlo arithmetic. It follows cancellation, outliers and a steep softmax through the
op's real code and data, which a formula from the dtype alone cannot.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.ops.dispatch import Kernel, kernel_of
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.compiler import never_compile
from opscope.torch_private.dispatcher import ObservingMode, Operator
from opscope.values.diff.precision import FLOAT32, Precision, of_dtype

# Maths libraries promise their functions to 4 ulp: 8 roundoffs, or as much as a sum of 64 terms.
_FEWEST_TERMS = 64
_POOL_SIZE = 1_000_003  # a prime, so that it never lines up with a tensor's rows


class Noise(ObservingMode):
    """Kernels run as they are while `precision` is None."""

    def __init__(self, seed: int, is_weight: Callable[[Tensor], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.precision: Precision | None = None
        self.is_weight = is_weight
        # Set where the weights have been rounded already. Their partners' noise stands for sums'.
        self.spares_weights = False
        # Drawing afresh for every weight would take longer than the model does.
        self._generator = torch.Generator().manual_seed(seed)
        self._pool = torch.rand(
            _POOL_SIZE, generator=self._generator, dtype=torch.float32, device="cpu"
        )

    def __torch_dispatch__(
        self, func: Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kernel, kwargs = kernel_of(func), kwargs or {}
        return kernel.run(*args, **kwargs) if types else self.run(kernel, args, kwargs)

    def run(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
        precision = self.precision
        if precision is None or kernel.is_view or kernel.ignored or kernel.allocates_only:
            return kernel.run(*args, **kwargs)
        is_pointwise = torch.Tag.pointwise in getattr(kernel.operator, "tags", ())
        sizes = (s for v in (*args, *kwargs.values()) if _is_plain_float(v) for s in v.shape)
        terms = _FEWEST_TERMS if is_pointwise else max(_FEWEST_TERMS, *sizes, 0)

        def disturbed(name: str, value: Any) -> Any:
            if name in kernel.writes or not _is_plain_float(value):
                return value
            return self._operand(value, precision, terms, is_pointwise)

        result = kernel.run(
            *map(disturbed, kernel.argument_names, args),
            **{name: disturbed(name, value) for name, value in kwargs.items()},
        )
        if not (is_pointwise or kernel.writes) and precision.digits >= FLOAT32.digits:
            result = self._accumulated(result, math.sqrt(terms) * precision.roundoff)
        return self._result(result, precision, bool(kernel.writes), is_pointwise)

    def _accumulated(self, result: Any, size: float) -> Any:
        """Each addition rounds the sum so far. Where terms share a sign, that dwarfs any one."""
        if not _is_plain_float(result) or result.dtype.itemsize < 4:
            return result
        moved = torch.where(result == result.round(), result, self._moved(result, size))
        return torch.empty_like(result).copy_(_unless_overflow(result, moved))

    def _moved(self, tensor: Tensor, size: float) -> Tensor:
        return torch.addcmul(tensor, tensor, self._uniform(tensor) - 0.5, value=2 * size)

    def _operand(
        self, tensor: Tensor, precision: Precision, terms: int, is_pointwise: bool
    ) -> Tensor:
        is_weight = self.is_weight(tensor)
        if is_weight and self.spares_weights:
            return tensor
        bits = precision.weight_bits if is_weight else precision.activation_bits
        if bits is not None and not is_pointwise and tensor.dim() > 1:
            tensor = self._on_integer_grid(tensor, bits, precision.block, precision.per_row)
        if _digits(tensor) > precision.digits:
            tensor = _nearest(tensor, precision, is_weight)
            if precision.digits < FLOAT32.digits:
                return tensor  # Next to this rounding, the accumulator's is nothing.
        # A computed sum of n terms is the exact sum of terms that are each off by about sqrt(n)
        # roundings. Where the tensor is no finer than the format, this stands for its rounding too.
        size = math.sqrt(terms) * min(precision.roundoff, FLOAT32.roundoff) + precision.roundoff
        wide = tensor if tensor.dtype.itemsize >= 4 else tensor.float()
        moved = self._moved(wide, size)
        if wide is not tensor:
            moved = self._round(moved, of_dtype(_dtype_name(tensor))).to(tensor.dtype)
        # Positions and masks are whole numbers, and are exact.
        return moved if is_weight else torch.where(tensor == tensor.round(), tensor, moved)

    def _result(self, result: Any, precision: Precision, in_place: bool, is_pointwise: bool) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(
                [self._result(r, precision, in_place, is_pointwise) for r in result]
            )
        if not _is_plain_float(result):
            return result
        rounded = result
        bits = None if precision.block or precision.per_row else precision.activation_bits
        if bits is not None and not is_pointwise and result.dim() > 1:
            rounded = self._on_integer_grid(rounded, bits)
        if _digits(result) > precision.digits:
            rounded = self._round(rounded, precision)
        if rounded is result:
            return result
        # The strides are kept, since a view may follow.
        return (result if in_place else torch.empty_like(result)).copy_(rounded)

    def _round(self, tensor: Tensor, precision: Precision) -> Tensor:
        """Round up or down at random. That leaves exact results alone, so copies add no noise."""
        step = _spacing(tensor, precision)
        return _unless_overflow(tensor, (tensor / step + self._uniform(tensor)).floor() * step)

    def _on_integer_grid(
        self, tensor: Tensor, bits: int, block: int | None = None, per_row: bool = False
    ) -> Tensor:
        size = tensor.float().abs().nan_to_num(0, 0, 0)
        # Eight bits may share a scale over the tensor. Fewer have one per row or column, at least.
        if block is not None and size.shape[-1] % block == 0:
            top = size.unflatten(-1, (-1, block)).amax(-1).repeat_interleave(block, -1)
        elif bits >= 8 and not per_row:
            top = size.amax()
        else:
            top = torch.maximum(size.amax(-1, keepdim=True), size.amax(-2, keepdim=True))
        step = top / (2 ** (bits - 1) - 1)
        rounded = (tensor / step + self._uniform(tensor)).floor() * step
        return _unless_overflow(tensor, rounded.to(tensor.dtype))

    def _uniform(self, like: Tensor) -> Tensor:
        count = like.numel()
        start = int(torch.randint(_POOL_SIZE, (), generator=self._generator, device="cpu"))
        pool = self._pool = self._pool.to(like.device)
        if start + count > _POOL_SIZE:
            pool = pool.repeat(count // _POOL_SIZE + 2)
        return pool[start : start + count].view(like.shape)


never_compile(Noise.__torch_dispatch__, nor_callees=True)


def _is_plain_float(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype.itemsize > 1
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta)
        and value.numel() > 0
    )


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _digits(tensor: Tensor) -> int:
    return of_dtype(_dtype_name(tensor)).digits


def _spacing(tensor: Tensor, precision: Precision) -> Tensor:
    exponent = torch.frexp(tensor).exponent.clamp(min=precision.min_exponent)
    return torch.exp2(
        (exponent - precision.digits).to(torch.promote_types(tensor.dtype, torch.float32))
    )


def _nearest(tensor: Tensor, precision: Precision, is_weight: bool) -> Tensor:
    if is_weight and precision.name in ("bfloat16", "float16", "float32"):  # Much the faster way.
        return tensor.to(getattr(torch, precision.name)).to(tensor.dtype)
    step = _spacing(tensor, precision)
    return _unless_overflow(tensor, (tensor / step).round() * step)


def _unless_overflow(tensor: Tensor, rounded: Tensor) -> Tensor:
    """An overflow is a fault, and nothing that rounding may explain."""
    rounded = rounded.to(tensor.dtype)
    return torch.where(rounded.isfinite(), rounded, tensor)
