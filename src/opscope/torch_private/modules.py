"""A module's members, and the wrappers that may be around it."""

from typing import Any

import torch
from torch import nn

_WRAPPED_ATTRIBUTES = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a DDP, FSDP, compile or checkpoint wrapper."""
    # By name, since importing all these classes takes seconds.
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPED_ATTRIBUTES:
            return children_of(module).get(_WRAPPED_ATTRIBUTES[cls.__name__])
    return None


def forward_of(cls: type) -> Any:
    # TorchScript's is a descriptor that cannot be read from its class.
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


def has_forward(module: nn.Module) -> bool:
    return forward_of(type(module)) is not nn.Module.forward or "forward" in vars(module)


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, torch.jit.ScriptModule)
        or vars(module).get("_compiled_call_impl") is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        or hasattr(forward_of(type(module)), "_torchdynamo_orig_callable")
    )
