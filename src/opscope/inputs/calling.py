"""Calling a user's model for our own ends, and leaving it as it was."""

import contextlib
import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from opscope.errors import InputError

Inputs = Mapping[str, Any] | tuple[Any, ...] | list[Any] | torch.Tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    if isinstance(inputs, torch.Tensor):
        return (inputs,), {}
    raise InputError(
        f"inputs: a {type(inputs).__name__} cannot be passed to a model; give a dict of keyword "
        "arguments, a tuple of positional ones, or a tensor"
    )


class _Detaching(TorchFunctionMode):
    """Reaches every tensor that `deepcopy` does, as in a KV cache."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copied(arguments: Arguments) -> Arguments:
    """Copy arguments, which a call may write to, even if they are part of a graph."""
    try:
        with _Detaching():
            return copy.deepcopy(arguments)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the model's arguments cannot be copied ({error}), so its call cannot be repeated; "
            "use opscope.inspect(model, inputs, recipe=...) on plain tensors"
        ) from error


def spare_copy(arguments: Arguments) -> Arguments | None:
    """Where it can, this keeps the tensors' strides, shared memory and need of a gradient."""
    for way in (copy.deepcopy, copied):
        with contextlib.suppress(RuntimeError, TypeError, InputError):
            return way(arguments)
    return None


@contextlib.contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Put back the model's buffers, gradients and caches, and the random number generators."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer) and not buffer.is_meta
    ]
    gradients = [
        (p, p.grad) for p in model.parameters() if p.is_leaf and not nn.parameter.is_lazy(p)
    ]
    attributes = [(module, _state_of(module)) for module in model.modules()]
    devices = {p.device.index for p in model.parameters() if p.is_cuda}
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, state in attributes:
            _restore(module, state)
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.data.copy_(values)


_BUILT_IN = frozenset(vars(nn.Module()))
_State = dict[str, tuple[Any, Any]]


def _state_of(module: nn.Module) -> _State:
    """Note what could be a cache or its length: tensors, counts, and what is in lists and dicts."""
    # Wrappers such as DDP set themselves up on their first call, and must stay so.
    if type(module).__module__.startswith("torch.") or isinstance(module, LazyModuleMixin):
        return {}
    return {
        name: (value, copy.copy(value) if type(value) in (list, dict) else None)
        for name, value in vars(module).items()
        if name not in _BUILT_IN
    }


def _restore(module: nn.Module, state: _State) -> None:
    now = vars(module)
    for name, (value, contents) in state.items():
        if isinstance(now.get(name), torch.Tensor | tuple) or type(now.get(name)) in (
            int,
            list,
            dict,
        ):
            now[name] = value
        if isinstance(contents, list):
            value[:] = contents
        elif contents is not None:
            value.clear()
            value.update(contents)
