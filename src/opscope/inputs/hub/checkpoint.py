"""Loading a checkpoint's config and weights."""

from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.architecture import check_generates, choose_class
from opscope.inputs.hub.failures import explained
from opscope.inputs.hub.options import Options
from opscope.messages import counted, say

_NAMES_SHOWN = 3


def load_config(options: Options) -> PreTrainedConfig:
    with explained(options.name, "config.json"):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            options.name,
            trust_remote_code=options.trust_remote_code,
            local_files_only=options.local_files_only,
        )
    return config


def load_weights(config: PreTrainedConfig, options: Options) -> PreTrainedModel:
    with (
        explained(options.name, "weights", is_offline=options.local_files_only),
        torch.random.fork_rng(devices=[]),
    ):
        chosen = choose_class(config, options)
        # The weights that the checkpoint lacks are then the same in every run.
        torch.default_generator.manual_seed(0)
        found, report = chosen.from_pretrained(
            options.name,
            config=config,
            dtype=options.dtype,
            trust_remote_code=options.trust_remote_code,
            local_files_only=options.local_files_only,
            weights_only=True,
            use_kernels=False,
            # Reported below, with the shapes, which transformers' own error leaves out.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options.kernel_choices(),
        )
    model: PreTrainedModel = found
    if options.generate:
        check_generates(type(model), options)
    _check_report(report, type(model).__name__, options.name)
    try:
        torch.nn.Module.to(model, options.device)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"--model {options.name} does not fit on {options.device}; "
            "try --dtype bfloat16 or --device cpu"
        ) from error
    return model


def _check_report(report: dict[str, Any], class_name: str, name: str) -> None:
    if report["mismatched_keys"]:
        key, saved, expected = min(report["mismatched_keys"])
        raise InputError(
            f"--model {name}: {key} is {list(saved)} in the weights but {list(expected)} by "
            "config.json; use the config that was saved with these weights"
        )
    if missing := sorted(report["missing_keys"]):
        shown = ", ".join(missing[:_NAMES_SHOWN]) + (", ..." if missing[_NAMES_SHOWN:] else "")
        say(
            f"{name} lacks {counted(len(missing), 'weight')} of {class_name}, "
            f"initialised at random with a fixed seed: {shown}"
        )
