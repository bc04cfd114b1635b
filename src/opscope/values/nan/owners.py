"""Says what a tensor is to the model: a parameter, its gradient, a buffer, or data."""

import weakref
from collections.abc import Iterator

from torch import Tensor, UntypedStorage

from opscope.kernels.strided import address_of
from opscope.ops.arguments import Keyed
from opscope.ops.roots import Roots
from opscope.ops.tree import parameters_in
from opscope.torch_private.memory import local_shard
from opscope.values.nan.events import Operand


class Owners:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._data: weakref.WeakKeyDictionary[UntypedStorage, str] = weakref.WeakKeyDictionary()

    def note_data(self, tensors: Keyed) -> None:
        for key, tensor in tensors:
            if address_of(tensor):
                self._data.setdefault(tensor.untyped_storage(), key)

    def name(self, operands: list[Operand]) -> None:
        """Set each one's `owner`. It walks the whole model, so it is kept for rare occasions."""
        held: dict[UntypedStorage | None, list[tuple[int, str, str]]] = {}
        for kind, name, tensor in self._tensors():
            shard = local_shard(tensor)
            tensor = tensor if shard is None else shard
            if address := address_of(tensor):
                held.setdefault(tensor.untyped_storage(), []).append((address, kind, name))
        for operand in operands:
            if sharers := held.get(operand.storage):
                # Several may lie in one flat buffer. Of tied ones, the first name wins.
                start = address_of(operand.values)
                before = [sharer for sharer in sharers if sharer[0] <= start] or sharers
                operand.owner = max(before, key=lambda sharer: sharer[0])[1:]
            elif operand.storage is not None and operand.storage in self._data:
                operand.owner = "data", self._data[operand.storage]

    def _tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        for unit in self._roots.units():
            prefix, module = f"{unit.path}." if unit.path else "", unit.module()
            for name, parameter in parameters_in(unit, prefix):
                yield "parameter", name, parameter
                if parameter.is_leaf and parameter.grad is not None:
                    yield "gradient", name, parameter.grad
            for name, buffer in module.named_buffers(recurse=False) if module is not None else ():
                yield "buffer", prefix + name, buffer
