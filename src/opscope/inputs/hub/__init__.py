"""Hugging Face models, by name or from a folder, with input that they can run on."""

from opscope.inputs.hub.failures import missing_package
from opscope.inputs.hub.loaded import LoadedModel
from opscope.inputs.hub.options import check_options
from opscope.inputs.model_request import ModelRequest

__all__ = ["LoadedModel", "load"]


def load(request: ModelRequest) -> LoadedModel:
    """Load the model and prepare its input, or raise an InputError that says what to change."""
    options = check_options(request)
    try:
        from opscope.inputs.hub.loading import load_checked
    except ModuleNotFoundError as error:
        raise missing_package("--model", error) from error
    return load_checked(options)
