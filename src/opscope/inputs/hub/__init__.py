"""Hugging Face models, by name or from a folder, with input that they can run on."""

import contextlib
from collections.abc import Iterator

from torch import nn

from opscope.inputs.hub.failures import missing_package
from opscope.inputs.hub.loaded import LoadedModel
from opscope.inputs.hub.options import check_options
from opscope.inputs.model_request import ModelRequest

__all__ = ["LoadedModel", "check_options", "load", "load_alone"]


def load(request: ModelRequest) -> LoadedModel:
    """Load the model and prepare its input, or raise an InputError that says what to change."""
    options = check_options(request)
    with _needing_the_extra():
        from opscope.inputs.hub.loading import load_checked
    return load_checked(options)


def load_alone(request: ModelRequest) -> nn.Module:
    """Load a model whose input will come from elsewhere."""
    options = check_options(request)
    with _needing_the_extra():
        from opscope.inputs.hub.loading import load_model
    return load_model(options)[0]


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_package("--model", error) from error
