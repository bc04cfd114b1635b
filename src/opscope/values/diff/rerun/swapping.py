"""Puts other tensors into whatever a module takes or returns."""

import contextlib
from collections.abc import Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from opscope.torch_private.dispatcher import unobserved

Swaps = Mapping[int, tuple[Tensor, Tensor]]  # by the old tensor's id: the old and the new
_MAX_DEPTH = 6


class Swapper:
    """Lists, dicts and objects are changed in place, since one may be a cache that others hold."""

    def __init__(self) -> None:
        self._changes: list[tuple[Any, Any, Any, Any]] = []
        self._kept: list[tuple[Tensor, Tensor]] = []

    def keep_values(self, tensor: Tensor) -> None:
        """Have `undo` restore a tensor that is about to be written to."""
        with unobserved():
            self._kept.append((tensor, tensor.clone()))

    def swap(self, value: Any, swaps: Swaps, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            return swaps[id(value)][1] if id(value) in swaps else value
        if not swaps or depth > _MAX_DEPTH or isinstance(value, nn.Module | type | ModuleType):
            return value
        if isinstance(value, tuple):
            items = [self.swap(item, swaps, depth + 1) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)

        holder = (
            value if isinstance(value, list | MutableMapping) else getattr(value, "__dict__", {})
        )
        for key, old in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if (new := self.swap(old, swaps, depth + 1)) is not old:
                holder[key] = new
                self._changes.append((holder, key, old, new))
        return value

    def undo(self) -> None:
        """Some of the containers may belong to the model."""
        while self._kept:
            overwrite(*self._kept.pop())
        while self._changes:
            holder, key, old, new = self._changes.pop()
            is_there = key < len(holder) if isinstance(holder, list) else key in holder
            if is_there and holder[key] is new:
                holder[key] = old


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Through `data`, which autograd does not count. An expanded tensor has to stay as it is."""
    with unobserved(), contextlib.suppress(RuntimeError):
        tensor.data.copy_(values)
