"""Hugging Face models, by name or from a folder, with input that they can run on."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from opscope.inputs.hub.loaded import LoadedModel
from opscope.inputs.hub.options import check_options
from opscope.inputs.model_request import ModelRequest
from opscope.inputs.packages import missing_package

__all__ = [
    "LoadedModel",
    "check_options",
    "load",
    "load_alone",
    "load_weightless",
    "needing_the_extra",
]


def load(request: ModelRequest, model: Any = None) -> LoadedModel:
    """Load the model and prepare its input, or raise an InputError that says what to change.

    `model` is the request's, if it has been loaded by other means.
    """
    options = check_options(request)
    with needing_the_extra():
        from opscope.inputs.hub.loading import load_checked
    return load_checked(options, model)


def load_alone(request: ModelRequest) -> nn.Module:
    """Load a model whose input will come from elsewhere."""
    options = check_options(request)
    with needing_the_extra():
        from opscope.inputs.hub.loading import load_model
    return load_model(options)[0]


def load_weightless(request: ModelRequest) -> nn.Module:
    """Build a language model on the meta device. Only its config is read."""
    with needing_the_extra():
        from opscope.inputs.hub.weightless import build_on_meta
    model: nn.Module = build_on_meta(request)
    return model


@contextlib.contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise missing_package("a Hugging Face model", error) from error
