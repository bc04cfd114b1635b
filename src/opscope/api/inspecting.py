"""`opscope.inspect`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from opscope.api.dumping import PathLike, recording, require_module
from opscope.api.inspection import read_inspection
from opscope.api.options import Options
from opscope.errors import InputError
from opscope.report.inspection import Inspection

Inputs = Mapping[str, Any] | tuple[Any, ...] | list[Any] | torch.Tensor


def inspect(
    model: nn.Module, inputs: Inputs, out: PathLike | None = None, *, force: bool = False
) -> Inspection:
    """Run the model without gradients, and return each layer's output statistics and time.

    The model runs twice, since a first call is slow. Its buffers and the random number
    generators are put back after each.

    Args:
        model: Any module, wrapped or not.
        inputs: A dict of keyword arguments, a tuple of positional ones, or a tensor.
        out: The run's folder; by default a new one under `opscope-runs/`.
        force: Replace a run that is in `out`.
    """
    require_module(model)
    args, kwargs = _as_arguments(inputs)
    with torch.no_grad():
        if (spare := _spare_copy((args, kwargs))) is not None:
            with _state_kept(model):
                model(*spare[0], **spare[1])
        options = Options(kind="inspect", depth="layer")
        with _state_kept(model), recording(model, out, options, force) as session:
            model(*args, **kwargs)
    return read_inspection(session.recording.folder, type(model).__name__)


def _as_arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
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


def _spare_copy(arguments: Any) -> Any:
    """Copy the inputs for the warm-up, which may write to them or fill their cache."""
    try:
        return copy.deepcopy(arguments)
    except (RuntimeError, TypeError):  # Part of a graph, say. The one call is then a cold one.
        return None


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    # Only in training does a forward move running statistics.
    modules = (module for module in model.modules() if module.training)
    buffers = (b for module in modules for b in module.buffers(recurse=False))
    saved = [(b, b.clone()) for b in buffers if not torch.nn.parameter.is_lazy(b)]
    devices = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        for buffer, values in saved:
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
