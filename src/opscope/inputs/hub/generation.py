"""Greedy generation of a fixed number of tokens."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from opscope.errors import InputError
from opscope.inputs.hub.needs import decoder_limits, decoder_start
from opscope.inputs.hub.quiet import quiet


def check_room(config: PreTrainedConfig, new_tokens: int) -> None:
    positions = decoder_limits(config).positions
    # The shortest prompt: one token, and after it Whisper's tokens for language and task.
    prompt = 1 + len(getattr(config, "forced_decoder_ids", None) or ())
    if positions is not None and prompt + new_tokens > positions:
        raise InputError(
            f"--generate {new_tokens}: the model has {positions:,} positions, the prompt "
            f"included; give at most {positions - prompt}"
        )


def greedy(model: Any, new_tokens: int) -> Callable[..., Any]:
    settings = {
        "max_new_tokens": new_tokens,
        "min_new_tokens": new_tokens,
        # Each of the rest overrides what a checkpoint's generation_config.json may ask for.
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "penalty_alpha": None,
        "max_time": None,
        "stop_strings": None,
    }
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = decoder_start(model)
    if "force_unique_generate_call" in inspect.signature(model.generate).parameters:
        # Whisper would start again after each timestamp, with as many tokens again.
        settings["force_unique_generate_call"] = True

    def generate(**batch: Any) -> Any:
        with quiet():
            return model.generate(**batch, **settings)

    return generate
