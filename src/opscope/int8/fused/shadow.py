"""Runs a block's own Python with each call of an inner module handed to us.

The block is not touched, so other threads may use it meanwhile. No hook runs, and no dropout.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from opscope.int8.fused.description import UnfusableError
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.eager import adopt_children
from opscope.torch_private.modules import children_of

# It is given a module's path and its `forward`, and returns what the module's caller is to get.
Intercept = Callable[[str, Callable[..., Any], Args, Kwargs], Any]


def run_shadowed(block: nn.Module, intercept: Intercept, args: Args, kwargs: Kwargs) -> Any:
    return _shadow(block, "", intercept).forward(*args, **kwargs)


def _shadow(module: nn.Module, path: str, intercept: Intercept) -> nn.Module:
    cls: type = type(module)
    shadow = object.__new__(_shadow_type(cls))
    vars(shadow).update(vars(module), training=False, _intercept=functools.partial(intercept, path))
    vars(shadow).pop("forward", None)
    children = {
        name: None if child is None else _shadow(child, f"{path}.{name}".lstrip("."), intercept)
        for name, child in children_of(module).items()
    }
    adopt_children(shadow, children)
    return shadow


@functools.cache
def _shadow_type(cls: type) -> type[nn.Module]:
    def call(shadow: Any, /, *args: Any, **kwargs: Any) -> Any:
        return shadow._intercept(shadow.forward, args, kwargs)

    # The native block would leave it stale.
    def store(shadow: Any, name: str, value: object) -> None:
        if not hasattr(shadow, name) or getattr(shadow, name) is not value:
            raise UnfusableError(f"it stores {name} as it runs")

    return type(cls.__name__, (cls,), {"__call__": call, "__setattr__": store})
