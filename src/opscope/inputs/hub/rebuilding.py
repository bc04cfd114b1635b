"""What a Hugging Face model needs beside its weights, and an empty model made from that."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from opscope.errors import InputError
from opscope.inputs.hub.checkpoint import load_config, load_weights
from opscope.inputs.hub.options import check_options
from opscope.inputs.hub.processors import Processors
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub_files import hub_is_unreachable
from opscope.inputs.model_request import ModelRequest
from opscope.messages import gist

_GENERATION = "generation_config.json"
# A saved folder must not be able to name a Hub repository as its attention kernel.
_ATTENTIONS = ("eager", "sdpa")


def save_beside(
    model: Any, processors: Sequence[Any], folder: Path
) -> tuple[str | None, str | None, str]:
    """Write the config and the rest, and return what `empty_model` needs to be told."""
    with quiet():
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        (folder / "config.json").write_text(config.to_json_string(), encoding="utf-8")
        if model.can_generate() and model.generation_config is not None:
            # Not save_pretrained(), which refuses settings that generate() only warns of.
            model.generation_config.to_json_file(folder / _GENERATION)
        for processor in processors:
            processor.save_pretrained(folder)
    is_built_in = getattr(transformers, type(model).__name__, None) is type(model)
    attention = getattr(model.config, "_attn_implementation", None)
    dtype = next((t.dtype for t in model.parameters() if t.is_floating_point()), torch.float32)
    return type(model).__name__ if is_built_in else None, attention, str(dtype).partition(".")[2]


def processors_at_hand(name: str) -> list[Any]:
    """Return the tokenizer and processor of a model's folder or cached download, if it has any."""
    found = []
    for part in ("tokenizer", "image", "audio"):
        try:
            options = replace(check_options(ModelRequest(name)), local_files_only=True)
            with quiet():
                found.append(getattr(Processors(options), part))
        except (InputError, OSError):
            continue
    return [processor for processor in found if processor is not None]


def with_weights_of(source: ModelRequest, folder: Path) -> PreTrainedModel:
    """Load a checkpoint into the class that a folder's config names.

    Left to itself it takes its own, and bert-base would bring a head that a BertModel never had.
    """
    options = replace(check_options(source), local_files_only=hub_is_unreachable(source.name))
    with quiet():
        return load_weights(load_config(replace(options, name=str(folder))), options)


def empty_model(folder: Path, class_name: str, attention: object, dtype: str) -> PreTrainedModel:
    """Its weights are never written, so their memory is never touched."""
    usual_dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(getattr(torch, dtype))
        with quiet(), no_init_weights(), torch.random.fork_rng(devices=[]):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            chosen = getattr(transformers, class_name)
            if not issubclass(chosen, PreTrainedModel):
                raise TypeError(f"{class_name} is no model")
            config._attn_implementation = attention if attention in _ATTENTIONS else None
            model: PreTrainedModel = chosen(config)
            if (folder / _GENERATION).is_file():
                model.generation_config = GenerationConfig.from_pretrained(folder)
    except Exception as error:  # transformers raises every type there is.
        raise InputError(
            f"{folder}: cannot build a {class_name} from its config: {gist(error)}; "
            "copy the folder again, or pass an instance as model="
        ) from error
    finally:
        torch.set_default_dtype(usual_dtype)
    model.eval()
    return model
