"""A language model's modules, built from its config alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from opscope.errors import InputError
from opscope.inputs.hub.checkpoint import load_config
from opscope.inputs.hub.failures import explained
from opscope.inputs.hub.options import check_options
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub_files import hub_is_unreachable
from opscope.inputs.model_request import ModelRequest


def build_on_meta(request: ModelRequest) -> Any:
    """`request.name` may also be a config file."""
    file = Path(request.name).expanduser()
    is_file = file.is_file()
    # Elsewhere a file is a mistake, so a stand-in name gets the other options checked.
    options = check_options(replace(request, name="a/config") if is_file else request)
    is_local = is_file or hub_is_unreachable(options.name)
    options = replace(
        options, name=str(file) if is_file else options.name, local_files_only=is_local
    )
    with quiet():
        config = load_config(options)
        with explained(options.name, "modules"), torch.device("meta"):
            try:
                return AutoModelForCausalLM.from_config(
                    config,
                    dtype=options.dtype,
                    trust_remote_code=options.trust_remote_code,
                    **options.kernel_choices(),
                )
            except ValueError as error:
                if "Unrecognized configuration class" not in str(error):
                    raise
                raise InputError(
                    f'--model {options.name}: "{config.model_type}" is not a causal language '
                    "model; record a script that trains it, with --world_size"
                ) from None
