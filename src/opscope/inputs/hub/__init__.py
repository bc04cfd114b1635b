"""Hugging Face models, by name or from a folder, with input that they can run on."""

from types import ModuleType

from torch import nn

from opscope.inputs.hub.failures import missing_package
from opscope.inputs.hub.loaded import LoadedModel
from opscope.inputs.hub.options import check_options
from opscope.inputs.model_request import ModelRequest

__all__ = ["LoadedModel", "check_options", "load", "load_alone"]


def load(request: ModelRequest) -> LoadedModel:
    """Load the model and prepare its input, or raise an InputError that says what to change."""
    options = check_options(request)
    loaded: LoadedModel = _loading().load_checked(options)
    return loaded


def load_alone(request: ModelRequest) -> nn.Module:
    """Load a model whose input will come from elsewhere."""
    options = check_options(request)
    model: nn.Module = _loading().load_model(options)[0]
    return model


def _loading() -> ModuleType:
    try:
        from opscope.inputs.hub import loading
    except ModuleNotFoundError as error:
        raise missing_package("--model", error) from error
    return loading
