"""Calling a user's model for our own ends, and leaving it as it was."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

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


def spare_copy(arguments: Arguments) -> Arguments | None:
    try:
        return copy.deepcopy(arguments)
    except (RuntimeError, TypeError):  # Part of a graph, say.
        return None


@contextlib.contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Put back the model's buffers and gradients, and the random number generators."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer) and not buffer.is_meta
    ]
    gradients = [
        (p, p.grad) for p in model.parameters() if p.is_leaf and not nn.parameter.is_lazy(p)
    ]
    devices = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, values in buffers:
            # One that has grown is a table that the module keeps a record of, and stays.
            if getattr(module, name).shape == values.shape == buffer.shape:
                setattr(module, name, buffer)
                if not torch.equal(buffer, values):
                    buffer.data.copy_(values)
