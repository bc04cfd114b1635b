"""Ways to make a candidate, sound or not."""

import copy

import torch
from models import hugging_face

import opscope

IDS = torch.randint(2, 64, (2, 9), generator=torch.Generator().manual_seed(1))


def lively(family, **settings):
    """A tiny model whose attention and biases matter, which they do not when it is fresh."""
    model = hugging_face(family, **settings)
    generator = torch.Generator().manual_seed(2)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 0.2 * noise + (parameter.dim() == 1 and "bias" not in name)
    return model


def batch_for(family):
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS[:, :5]} if family == "t5" else {})


def twin(model, dtype=torch.float32):
    return copy.deepcopy(model).to(dtype)


def scaled(model, path, factor=1.03):
    def scale(module, inputs, output):
        if isinstance(output, tuple):
            return output[0] * factor, *output[1:]
        return output * factor

    model.get_submodule(path).register_forward_hook(scale)
    return model


def recorded(folder, model, *args, settings=None, **kwargs):
    with torch.no_grad(), opscope.dump(model, folder, **(settings or {})):
        model(*args, **kwargs)
    return folder


def assert_rounding(found):
    assert found.verdict in ("identical", "rounding"), found
    assert found.culprit is None


def assert_fault(found, path, cause=""):
    assert (found.verdict, found.culprit) == ("fault", path), found
    assert cause in (found.cause or ""), found
