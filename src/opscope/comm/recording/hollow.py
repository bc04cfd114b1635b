"""Runs a model with neither the memory nor the arithmetic.

Large tensors are allocated and never written, so the system gives them no pages, and an operator
on them only works out its shapes. Unlike fake tensors they are ordinary ones, so DDP's reducer,
`.item()` and a script's own bookkeeping in small or integer tensors all work.
"""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.ops.arguments import tensors_in
from opscope.ops.dispatch import Kernel, kernel_of
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.compiler import never_compile
from opscope.torch_private.dispatcher import ObservingMode, Operator, out_arguments, schema_of
from opscope.torch_private.distributed import in_place_twin
from opscope.torch_private.memory import has_no_values

# Tensors of up to so many elements are real. Integers are token ids, masks and meshes.
_REAL_FLOATS, _REAL_INTEGERS = 1 << 10, 1 << 22
_PR_SET_THP_DISABLE, _MAP_NORESERVE = 41, 0x4000


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() > (_REAL_FLOATS if tensor.is_floating_point() else _REAL_INTEGERS)


class HollowMode(ObservingMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By operator and arguments; None where it must really run.
        self._results: dict[object, Any] = {}
        if sys.platform == "linux":
            # Or the header that malloc writes before each tensor would cost a huge page.
            ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)

    def __torch_dispatch__(
        self, func: Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kernel, kwargs = kernel_of(func), kwargs or {}
        inputs = tensors_in((args, tuple(kwargs.values())))
        if any(map(has_no_values, inputs)):
            return kernel.run(*args, **kwargs)
        # `weight.data` comes with the type Parameter, though that has no dispatch of its own.
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A DTensor comes back here as its shard.
        if kernel.is_collective and any(map(is_large, inputs)) and (twin := in_place_twin(func)):
            return twin(
                _mapped(_allocate, _mapped(_shape_of, args[0]), _Shape), *args[1:], **kwargs
            )
        if not _computes(kernel, inputs, kwargs):
            return kernel.run(*args, **kwargs)
        if kernel.writes and any(map(is_large, inputs)):
            if not out_arguments(func) and len(kernel.writes) == 1:
                return args[0] if _returns_anything(kernel) else None
            return _written(kernel, args, kwargs, self._shapes(kernel, inputs, args, kwargs))
        shapes = None if kernel.writes else self._shapes(kernel, inputs, args, kwargs)
        return kernel.run(*args, **kwargs) if shapes is None else _mapped(_allocate, shapes, _Shape)

    def _shapes(self, kernel: Kernel, inputs: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        key = repr((kernel.overload, _mapped(_shape_of, (args, tuple(kwargs.items())))))
        if key not in self._results:
            self._results[key] = None
            on_meta = {name: _mapped(_to_meta, value) for name, value in kwargs.items()}
            if "device" in kernel.argument_names:
                on_meta["device"] = "meta"
            # What depends on values, as `nonzero` does, has no answer.
            with contextlib.suppress(Exception):
                result = kernel.run(*_mapped(_to_meta, args), **on_meta)
                if any(map(is_large, (*inputs, *tensors_in(result)))):
                    self._results[key] = _mapped(_shape_of, result)
        return self._results[key]


never_compile(HollowMode.__torch_dispatch__, nor_callees=True)


def _computes(kernel: Kernel, inputs: list[Tensor], kwargs: Kwargs) -> bool:
    """Say whether an operator would read or write values in this machine's memory."""
    tags = getattr(kernel.operator, "tags", ())
    return not (
        kernel.is_view
        or kernel.ignored
        or "c10d" in kernel.name
        or torch.Tag.inplace_view in tags
        or kernel.name in ("aten.set_", "aten.resize_")
        or torch.device(kwargs.get("device") or "cpu").type != "cpu"
        or any(not tensor.is_cpu or tensor.layout != torch.strided for tensor in inputs)
    )


def _returns_anything(kernel: Kernel) -> bool:
    schema = schema_of(kernel.operator)
    return schema is None or bool(schema.returns)


def _written(kernel: Kernel, args: Args, kwargs: Kwargs, shapes: Any) -> Any:
    outputs = [kwargs[name] for name in out_arguments(kernel.operator)]
    if not _returns_anything(kernel):
        return None
    if shapes is None:
        return kernel.run(*args, **kwargs)
    if not outputs:
        return _mapped(_allocate, shapes, _Shape)
    for output, shape in zip(outputs, [shapes] if len(outputs) == 1 else shapes, strict=True):
        if output.shape != shape.size:
            output.resize_(shape.size)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _mapped(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_mapped(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _shape_of(tensor: Tensor) -> _Shape:
    return _Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate(shape: _Shape) -> Tensor:
    try:
        tensor = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype)
    except RuntimeError:
        # The system refuses more than it has in one piece, unless told that it need not back it.
        last = sum(
            (size - 1) * stride for size, stride in zip(shape.size, shape.stride, strict=True)
        )
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        pages = mmap.mmap(-1, (last + 1) * shape.dtype.itemsize, flags)
        return torch.frombuffer(pages, dtype=shape.dtype).as_strided(shape.size, shape.stride)
    # A small tensor will really be computed with, and an index must be in range.
    return tensor if is_large(tensor) else tensor.zero_()
