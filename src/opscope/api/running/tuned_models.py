"""`--model` for a Hugging Face model or for the folder of a tuned one."""

from pathlib import Path

from torch import nn

from opscope.errors import InputError
from opscope.inputs import hub
from opscope.inputs.hub import LoadedModel
from opscope.inputs.model_request import ModelRequest
from opscope.tuning.folder import is_tuned


def load(request: ModelRequest) -> LoadedModel:
    return hub.load(request, _tuned(request) if is_tuned(request.name) else None)


def load_alone(request: ModelRequest) -> nn.Module:
    return _tuned(request) if is_tuned(request.name) else hub.load_alone(request)


def _tuned(request: ModelRequest) -> nn.Module:
    from opscope.tuning.loading import load as load_folder

    fixed = {"dtype": request.dtype, "attention": request.attention}
    fixed["device"] = None if request.device == "cpu" else request.device
    for name, value in fixed.items():
        if value is not None:
            raise InputError(
                f"--{name} {value}: {request.name} is a tuned model, which runs on the CPU as it "
                f"was saved; leave --{name} out"
            )
    return load_folder(Path(request.name).expanduser(), None)
