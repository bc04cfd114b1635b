"""What input a model takes, read from its forward signature and its config."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Kind = Literal["text", "image", "audio"]

_ARGUMENTS: dict[Kind, tuple[str, ...]] = {
    "text": ("input_ids",),
    "image": ("pixel_values", "flattened_patches"),
    "audio": ("input_values", "input_features"),
}


@dataclass(frozen=True)
class Needs:
    arguments: frozenset[str]
    required: frozenset[str]
    # The argument that carries each kind of input, the main one first.
    kinds: dict[Kind, str]
    # A language model that finds its pictures and sounds by placeholder tokens in the text.
    placeholders: bool


def needs_of(model: PreTrainedModel) -> Needs:
    named = {
        name: parameter
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    main = model.main_input_name
    arguments = list(named) or [main]
    kinds: dict[Kind, str] = {}
    for argument in sorted(arguments, key=lambda name: name != main):
        for kind, names in _ARGUMENTS.items():
            if argument in names:
                kinds.setdefault(kind, argument)
    tokens = ("image_token_id", "image_token_index", "audio_token_id", "audio_token_index")
    placeholders = "text" in kinds and setting([model.config], *tokens) is not None
    if "decoder_input_ids" in arguments and not placeholders and "image" not in kinds:
        # An encoder that takes text or speech takes one of them at a time.
        kinds = dict(list(kinds.items())[:1])
    required = frozenset(name for name, p in named.items() if p.default is p.empty)
    return Needs(frozenset(arguments), required, kinds, placeholders)


def setting(configs: list[Any], *names: str) -> Any:
    """The first of these settings that is set, in the first config that has any."""
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), None)


def tower(config: PreTrainedConfig, *parts: str) -> list[Any]:
    """The configs that may describe one part of a composite model, innermost first."""
    inner = setting([config], *parts)
    return [*tower(inner, *parts), config] if isinstance(inner, PreTrainedConfig) else [config]


@dataclass(frozen=True)
class TokenLimits:
    configs: list[Any]
    vocabulary: int | None
    positions: int | None


def input_limits(model: PreTrainedModel) -> TokenLimits:
    configs = tower(model.config, "text_config", "text_encoder", "encoder")
    positions = _positions(configs, "max_encoder_position_embeddings")
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from after the padding index.
        if (
            name.endswith("position_embeddings")
            and isinstance(module, torch.nn.Embedding)
            and module.padding_idx is not None
            and module.num_embeddings == positions
        ):
            positions = module.num_embeddings - module.padding_idx - 1
    return TokenLimits(configs, setting(configs, "src_vocab_size", "vocab_size"), positions)


def decoder_limits(config: PreTrainedConfig) -> TokenLimits:
    configs = tower(config, "text_config", "decoder")
    return TokenLimits(
        configs,
        setting(configs, "decoder_vocab_size", "tgt_vocab_size", "vocab_size"),
        _positions(configs, "max_target_positions", "max_decoder_position_embeddings"),
    )


def decoder_start(model: PreTrainedModel) -> int:
    configs = [getattr(model, "generation_config", None), *decoder_limits(model.config).configs]
    start = setting(configs, "decoder_start_token_id")
    if start is None:
        start = setting(configs, "bos_token_id", "pad_token_id")
    return start or 0


def _positions(configs: list[Any], *specific: str) -> int | None:
    found = setting(configs, *specific, "max_position_embeddings", "max_seq_len")
    return found if isinstance(found, int) and found > 0 else None
