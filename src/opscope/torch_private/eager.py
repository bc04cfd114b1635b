"""What native code must know before it stands in for a module's own Python."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _module

from opscope.torch_private.dispatcher import ObservingMode

_C: Any = torch._C


def runs_plainly() -> bool:
    """Say whether ops now simply run: not traced, cast, transformed or under another's mode."""
    if _C._get_tracing_state() or _C._are_functorch_transforms_active():
        return False
    if torch.is_autocast_enabled("cpu"):
        return False
    depth = _C._len_torch_dispatch_stack()
    return not depth or all(
        isinstance(_C._get_dispatch_stack_at(place), ObservingMode) for place in range(depth)
    )


def forward_hooks_of(module: nn.Module | None) -> tuple[dict[int, Any], ...]:
    """Return the live tables of a module's forward hooks, or of those that all modules have."""
    if module is None:
        return _module._global_forward_pre_hooks, _module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def members_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the live tables of a module's attributes, submodules, parameters and buffers."""
    return vars(module), module._modules, module._parameters, module._buffers


def adopt_children(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    """Give a shallow copy submodules of its own."""
    vars(module)["_modules"] = children
