"""What a root's arguments say about its round: prefill or decode, and of how many tokens."""

from typing import Any

from torch import Tensor

from opscope.ops.arguments import module_inputs
from opscope.ops.op import Args, Kwargs
from opscope.ops.unit import Unit
from opscope.torch_private.dispatcher import unobserved


def continues_sequence(root: Unit, args: Args, kwargs: Kwargs) -> bool:
    """Say whether the root is given a KV cache that holds tokens, and so is decoding."""
    inputs = module_inputs(root, args, kwargs)
    if inputs.caches:
        return any(_holds_tokens(cache) for _, cache in inputs.caches)
    return any(
        ("past" in key or "cache" in key) and tensor.is_floating_point() and tensor.numel()
        for key, tensor in inputs.tensors
    )


def count_tokens(unit: Unit, args: Args, kwargs: Kwargs) -> int | None:
    """Count the tokens of the whole batch, if they come under Hugging Face's names."""
    named = dict(zip(unit.argument_names, args, strict=False)) | kwargs
    for name in ("input_ids", "decoder_input_ids", "inputs_embeds"):
        if isinstance(tensor := named.get(name), Tensor) and not tensor.is_nested:
            return (tensor.shape[:-1] if name == "inputs_embeds" else tensor.shape).numel()
    return None


def _holds_tokens(cache: Any) -> bool:
    try:
        with unobserved():
            return bool(cache.get_seq_length() > 0)
    except (ValueError, IndexError, AttributeError):  # A recurrent model's cache has no length.
        return bool(getattr(cache, "has_previous_state", lambda: False)())
