"""Predicts a kernel's operations and traffic from its schema, its tags and its tensors."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from opscope.ops.arguments import tensors_in
from opscope.ops.dispatch import Kernel
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.dispatcher import operator_family, out_arguments
from opscope.torch_private.memory import storage_id

Named = list[tuple[str, Tensor]]


def named_inputs(kernel: Kernel, args: Args, kwargs: Kwargs) -> Named:
    pairs = (*zip(kernel.argument_names, args, strict=False), *kwargs.items())
    return [(name, tensor) for name, value in pairs for tensor in tensors_in(value)]


def shape_of(tensor: Tensor) -> list[int] | None:
    """A nested tensor has none, and reading a symbolic size would fix its value."""
    with contextlib.suppress(RuntimeError):
        shape = list(tensor.shape)
        if all(type(size) is int for size in shape):
            return shape
    return None


def predict(kernel: Kernel, args: Args, kwargs: Kwargs, result: Any) -> tuple[int | None, ...]:
    """Return the operations and the bytes moved, each None if it cannot be told."""
    inputs, outputs = named_inputs(kernel, args, kwargs), tensors_in(result)
    tensors = [tensor for _, tensor in inputs] + outputs
    if kernel.is_view or kernel.allocates_only:
        return 0, 0
    if any(t.layout != torch.strided or shape_of(t) is None for t in tensors):
        return None, None
    if _only_renames_memory(kernel, inputs, outputs):
        return 0, 0
    # The optimiser's `_foreach_` kernels write in place and return nothing.
    outputs = outputs or [tensor for name, tensor in inputs if name in kernel.writes]
    return _flops(kernel, args, kwargs, result, outputs), _moved_bytes(kernel, inputs, outputs)


def _tags(kernel: Kernel) -> Any:
    return getattr(kernel.operator, "tags", ())


def _only_renames_memory(kernel: Kernel, inputs: Named, outputs: list[Tensor]) -> bool:
    if kernel.writes:
        return torch.Tag.inplace_view in _tags(kernel)
    # The schema of `_unsafe_view` does not admit to being a view.
    storages = {storage_id(tensor) for _, tensor in inputs} - {0}
    return bool(outputs) and all(storage_id(tensor) in storages for tensor in outputs)


def _flops(
    kernel: Kernel, args: Args, kwargs: Kwargs, result: Any, outputs: list[Tensor]
) -> int | None:
    # A formula may be a user's own, and may not expect these arguments.
    with contextlib.suppress(Exception):
        if formula := flop_registry.get(operator_family(kernel.operator)):
            return int(formula(*args, **kwargs, out_val=result))
        # torch has formulas for its accelerators' attention, but not for the CPU's.
        if kernel.argument_names[:3] == ("query", "key", "value") and args[0].dim() == 4:
            return int(sdpa_flop_count(*_attention_shapes(*args[:3])))
        if kernel.argument_names[1:4] == ("query", "key", "value") and args[1].dim() == 4:
            return int(sdpa_backward_flop_count(args[0].shape, *_attention_shapes(*args[1:4])))
    if torch.Tag.pointwise in _tags(kernel):
        return sum(tensor.numel() for tensor in outputs)
    if torch.Tag.reduction in _tags(kernel):
        return sum(tensor.numel() for tensor in tensors_in(args[:1]))
    return None


def _attention_shapes(query: Tensor, *others: Tensor) -> list[tuple[int, ...]]:
    """Keys and values that several heads share are multiplied once for each."""
    return [(*query.shape[:2], *tensor.shape[2:]) for tensor in (query, *others)]


def _moved_bytes(kernel: Kernel, inputs: Named, outputs: list[Tensor]) -> int:
    words = kernel.name.partition(".")[2].split("_")
    unread = set(out_arguments(kernel.operator))
    if words[0] in ("new", "copy", "fill", "zero") or words[-1] == "like":
        unread.add("self")
    read = [_size_bytes(tensor) for name, tensor in inputs if name not in unread]
    written = sum(map(_size_bytes, outputs))

    is_indexed = any(name in ("index", "indices") for name, _ in inputs)
    if is_indexed and kernel.writes:  # Only the rows that are named are touched.
        given = [_size_bytes(tensor) for name, tensor in inputs if name not in kernel.writes]
        return sum(given) + max(given, default=0)
    if is_indexed:  # An embedding reads no more of its table than it returns.
        read[:1] = [min(size, written) for size in read[:1]]
    return sum(read) + written


def _size_bytes(tensor: Tensor) -> int:
    """What `expand` repeats is read from memory once."""
    count = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride else min(size, 1)
    return count * tensor.element_size()
