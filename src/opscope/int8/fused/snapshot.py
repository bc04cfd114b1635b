"""Notices, at every call, if a block is no longer the one that its native twin was made from."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from opscope.int8.fused.description import UnfusableError
from opscope.kernels.transformer import still_hold
from opscope.torch_private.eager import forward_hooks_of, members_of
from opscope.torch_private.memory import read_only_address, version_of

_CAPTURING = "transformers.utils.output_capturing"


class Snapshot:
    """Covers every attribute, submodule and hook, and each parameter's memory."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        hooks = [table for module in (None, *modules[1:]) for table in forward_hooks_of(module)]
        members = [table for module in modules for table in members_of(module)]
        self._tables: tuple[dict[Any, Any], ...] = (*hooks, *members)
        self._values = tuple(value for table in self._tables for value in table.values())
        self.parameters = [p for p in block.parameters() if p.numel()]
        self._addresses = list(map(read_only_address, self.parameters))
        # A float linear is packed into a copy, which an edit would leave behind.
        packed = (m for m in modules if any(p.ndim > 1 for p in m.parameters(recurse=False)))
        self._copied = [p for m in packed for p in m.parameters() if not p.is_inference()]
        self._versions = list(map(version_of, self._copied))

    def holds(self) -> bool:
        return (
            still_hold(self._tables, self._values)
            and list(map(read_only_address, self.parameters)) == self._addresses
            and (not self._copied or list(map(version_of, self._copied)) == self._versions)
        )


def idle_hooks(block: nn.Module) -> set[str]:
    """Return the outputs that transformers' own hooks collect when asked, and else ignore.

    Raises:
        UnfusableError: If anything else waits for an inner module to be called.
    """
    if any(forward_hooks_of(None)):
        raise UnfusableError("a hook is registered for all modules")
    outputs = set()
    for path, module in block.named_modules():
        if module.training:
            raise UnfusableError("it is in training mode")
        if not path:
            continue
        if "forward" in vars(module):
            raise UnfusableError(f"the forward of {path} has been replaced")
        for hook in (hook for table in forward_hooks_of(module) for hook in table.values()):
            if (output := _collected_by(hook)) is None:
                raise UnfusableError(f"{path} has a hook")
            outputs.add(output)
    return outputs


def _collected_by(hook: Callable[..., Any]) -> str | None:
    if not inspect.isfunction(hook) or hook.__module__ != _CAPTURING:
        return None
    return inspect.getclosurevars(hook).nonlocals.get("key")


def is_collecting(outputs: set[str]) -> bool:
    collector = getattr(sys.modules[_CAPTURING], "_active_collector", None)
    return collector is None or not outputs.isdisjoint(collector.get() or ())
