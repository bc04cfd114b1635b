"""Choosing the class to load a checkpoint into."""

import re
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.failures import needs_trust
from opscope.inputs.hub.options import Options
from opscope.messages import say

# Causal comes last: for an encoder-decoder it names the decoder alone.
_GENERATING = (
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
)


def choose_class(config: PreTrainedConfig, options: Options) -> Any:
    """Return a model class, or the auto class that leads to the repository's own."""
    named = config.architectures[0] if config.architectures else None
    chosen = _built_in(config, named)
    if chosen is None or options.trust_remote_code:
        remote = _remote(config, named)
        if remote is not None and options.trust_remote_code:
            return remote
        if remote is not None and named is not None:
            raise needs_trust(options.name)
    bare = _mapped(config, transformers.MODEL_MAPPING)
    guessed = chosen is None
    chosen = chosen or _with_same_head(config, named or "") or bare or _generating(config)
    if chosen is None:
        raise InputError(
            f'--model {options.name}: transformers has no class "{named}" for a '
            f'{config.model_type} model; correct "architectures" in config.json'
        )
    if options.generate:
        if chosen is bare and not _encoder_only(config):
            chosen = _generating(config) or chosen
        check_generates(chosen, options)
    if guessed:
        problem = f'the unknown class "{named}"' if named else "no class"
        say(f'config.json names {problem} under "architectures"; using {chosen.__name__}')
    return chosen


def check_generates(chosen: type[PreTrainedModel], options: Options) -> None:
    # A CTC model's generate() transcribes in one pass, with no say in the number of tokens.
    if not chosen.can_generate() or chosen.__name__.endswith("ForCTC"):
        raise InputError(
            f"--generate {options.generate}: {options.name} is a {chosen.__name__}, which cannot "
            "generate; leave --generate out, or give a model with a language-model head"
        )


def _built_in(config: PreTrainedConfig, named: str | None) -> Any:
    found = getattr(transformers, named, None) if named else None
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    expected = getattr(found, "config_class", None)
    return found if is_model and expected and isinstance(config, expected) else None


def _remote(config: PreTrainedConfig, named: str | None) -> Any:
    offered = {
        auto: reference
        for auto, reference in getattr(config, "auto_map", {}).items()
        if auto.startswith("AutoModel") and hasattr(transformers, auto)
    }
    own = (auto for auto, reference in offered.items() if reference.endswith(f".{named}"))
    # The longest name is the one with a head.
    auto = next(own, None) or max(offered, key=len, default=None)
    return getattr(transformers, auto) if auto else None


def _with_same_head(config: PreTrainedConfig, named: str) -> Any:
    """The class for a name that has changed, as LLaMAForCausalLM has, or for a user's subclass."""
    if re.search("LMHead|ForConditionalGeneration", named):
        return _generating(config)
    head = re.search(r"For[A-Z]\w+$", named)
    if head is None:
        return None
    return _built_in(config, type(config).__name__.removesuffix("Config") + head[0]) or (
        _generating(config) if head[0] == "ForCausalLM" else None
    )


def _generating(config: PreTrainedConfig) -> Any:
    return next(filter(None, (_mapped(config, mapping) for mapping in _GENERATING)), None)


def _encoder_only(config: PreTrainedConfig) -> bool:
    """BERT and its kin have a causal class too, but their checkpoints were not trained for it."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes


def _mapped(config: PreTrainedConfig, mapping: Any) -> Any:
    found = mapping.get(type(config), None)
    return found[0] if isinstance(found, tuple | list) else found
