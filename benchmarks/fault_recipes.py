"""The ways to break one module. Each changes that module's own attributes and nothing else."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Attributes = dict[str, Any]
Change = Callable[[nn.Module, float], Attributes]
Fits = Callable[[nn.Module], bool]
ABSENT = object()


@dataclass(frozen=True)
class Recipe:
    kind: str
    name: str
    fits: Fits
    change: Change
    strength: float = 0.0
    slight: bool = False  # The strength is only a first guess, to be tuned down to the threshold.


@contextlib.contextmanager
def patched(module: nn.Module, attributes: Attributes) -> Iterator[None]:
    # A forward belongs to the class, so undoing one means deleting the instance's.
    before = {
        name: vars(module).get(name, ABSENT) if name == "forward" else getattr(module, name, ABSENT)
        for name in attributes
    }
    for name, value in attributes.items():
        setattr(module, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is ABSENT:
                delattr(module, name)
            else:
                setattr(module, name, value)


# Where a recipe fits.


def named(*endings: str) -> Fits:
    return lambda module: type(module).__name__.endswith(endings)


is_linear = named("Linear", "Conv1D")
is_norm = named("LayerNorm", "RMSNorm")
is_activation = named("Activation", "ReLU")


def is_leaf(module: nn.Module) -> bool:
    return not any(True for _ in module.children())


def computes(module: nn.Module) -> bool:
    return is_leaf(module) and not isinstance(module, nn.Dropout | nn.Identity)


def is_parent(module: nn.Module) -> bool:
    return not is_leaf(module)


def is_attention(module: nn.Module) -> bool:
    return hasattr(module, "scaling")


def has_weight(module: nn.Module) -> bool:
    return is_linear(module) or is_norm(module)


def has_bias(module: nn.Module) -> bool:
    return has_weight(module) and getattr(module, "bias", None) is not None


def is_square(module: nn.Module) -> bool:
    return is_linear(module) and module.weight.shape[0] == module.weight.shape[1]


# Changes that a parameter or an attribute shows.


def scale_weight(module: nn.Module, strength: float) -> Attributes:
    return {"weight": nn.Parameter(module.weight.detach() * (1 + strength))}


def perturb_weight(module: nn.Module, strength: float) -> Attributes:
    weight = module.weight.detach()
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return {"weight": nn.Parameter((weight.float() * (1 + strength * noise)).to(weight.dtype))}


def transpose_weight(module: nn.Module, strength: float) -> Attributes:
    return {"weight": nn.Parameter(module.weight.detach().T.contiguous())}


def zero_bias(module: nn.Module, strength: float) -> Attributes:
    return {"bias": nn.Parameter(torch.zeros_like(module.bias))}


def set_eps(module: nn.Module, strength: float) -> Attributes:
    return {"eps" if hasattr(module, "eps") else "variance_epsilon": strength}


def swap_activation(module: nn.Module, strength: float) -> Attributes:
    return {"__class__": nn.SiLU if isinstance(module, nn.ReLU) else nn.ReLU, "inplace": False}


def scale_attention(module: nn.Module, strength: float) -> Attributes:
    return {"scaling": module.scaling * (1 + strength)}


def flip_causality(module: nn.Module, strength: float) -> Attributes:
    return {"is_causal": not module.is_causal}


def change_rope_base(module: nn.Module, strength: float) -> Attributes:
    pairs = len(module.inv_freq)
    return {"inv_freq": strength ** -(torch.arange(pairs).to(module.inv_freq) / pairs)}


def shorten_relative_positions(module: nn.Module, strength: float) -> Attributes:
    return {"relative_attention_max_distance": int(strength)}


# Changes to the code, which leave every parameter and setting as it was.


def unseen(change: Change) -> Change:
    """The same mistake, as a constant in the forward: the attribute is wrong only meanwhile."""

    def hidden(module: nn.Module, strength: float) -> Attributes:
        original, attributes = module.forward, change(module, strength)

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with patched(module, attributes):
                return original(*args, **kwargs)

        return {"forward": forward}

    return hidden


def after(module: nn.Module, spoil: Callable[[torch.Tensor], torch.Tensor]) -> Attributes:
    original = module.forward

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return (spoil(output[0]), *output[1:]) if isinstance(output, tuple) else spoil(output)

    return {"forward": forward}


def scale_output(module: nn.Module, strength: float) -> Attributes:
    return after(module, lambda output: output * (1 + strength))


def skip_bias(module: nn.Module, strength: float) -> Attributes:
    return after(module, lambda output: output - module.bias)


def overflow_output(module: nn.Module, strength: float) -> Attributes:
    """Pass the result through fp16 with a scale that takes its largest values out of range."""

    def spoil(output: torch.Tensor) -> torch.Tensor:
        scale = strength * torch.finfo(torch.float16).max / output.float().abs().max()
        return ((output.float() * scale).half().float() / scale).to(output.dtype)

    return after(module, spoil)


def overflow_variance(module: nn.Module, strength: float) -> Attributes:
    """Square in fp16: a token with a value above 256 gets an infinite variance, and so zeros."""
    centred = isinstance(module, nn.LayerNorm)
    eps = module.eps if centred else module.variance_epsilon

    def forward(hidden_states: torch.Tensor) -> torch.Tensor:
        values = hidden_states.float()
        if centred:
            values = values - values.mean(-1, keepdim=True)
        variance = values.half().square().float().mean(-1, keepdim=True)
        output = module.weight * (values * torch.rsqrt(variance + eps)).to(hidden_states.dtype)
        return output + module.bias if centred else output

    return {"forward": forward}


def use_quick_gelu(module: nn.Module, strength: float) -> Attributes:
    return {"forward": lambda input: input * torch.sigmoid(1.702 * input)}


def widen_mask(module: nn.Module, strength: float) -> Attributes:
    """Let each token see `strength` more positions, of padding or of the future."""
    original = module.forward
    signature = inspect.signature(original)
    name = "mask" if "mask" in signature.parameters else "attention_mask"

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        mask = call.arguments.get(name)
        if mask is None and module.is_causal:  # Without padding, sdpa is left to make the mask.
            tokens = call.arguments["hidden_states"].shape[1]
            mask = torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril()
        if mask is not None:
            columns = torch.arange(mask.shape[-1])
            call.arguments[name] = columns < mask.sum(-1, keepdim=True) + int(strength)
        return original(*call.args, **call.kwargs)

    return {"forward": forward}


def edited(kind: str, name: str, edits: dict[str, tuple[str, str]]) -> Recipe:
    """A mistake in the source of a forward; `edits` has the old and new text for each class."""

    def change(module: nn.Module, strength: float) -> Attributes:
        owner = type(module).__name__
        old, new = edits[owner]
        function = inspect.unwrap(type(module).forward)
        source = inspect.getsource(function)
        if old not in source:
            raise ValueError(f"{function.__qualname__} no longer has {old!r}; update {name!r}")
        # Inside a class of the same name, which transformers' decorators look for.
        scope: dict[str, Any] = {}
        exec(f"class {owner}:\n{source.replace(old, new, 1)}", function.__globals__, scope)
        return {"forward": types.MethodType(scope[owner].forward, module)}

    return Recipe(kind, name, lambda module: type(module).__name__ in edits, change)


FIRST_RESIDUAL = {
    "BertSelfOutput": ("hidden_states + input_tensor", "hidden_states"),
    "GPT2Block": ("attn_output + residual", "attn_output"),
    "LlamaDecoderLayer": ("residual + hidden_states", "hidden_states"),
    "T5LayerSelfAttention": ("hidden_states + self.dropout", "self.dropout"),
    "T5LayerCrossAttention": ("hidden_states + self.dropout", "self.dropout"),
    "Dinov2Layer": ("self.drop_path(hidden_states) + residual", "self.drop_path(hidden_states)"),
}
SECOND_RESIDUAL = {
    "BertOutput": ("hidden_states + input_tensor", "hidden_states"),
    "GPT2Block": ("residual + feed_forward_hidden_states", "feed_forward_hidden_states"),
    "LlamaDecoderLayer": ("self.mlp(hidden_states)", "self.mlp(hidden_states); residual = 0"),
    "T5LayerFF": ("hidden_states + self.dropout", "self.dropout"),
    "Dinov2Layer": ("self.mlp(hidden_states)", "self.mlp(hidden_states); residual = 0"),
}
POSITIONS = {
    "BertEmbeddings": ("position_embeddings(position_ids)", "position_embeddings(position_ids+1)"),
    "GPT2Model": ("self.wpe(position_ids)", "self.wpe(position_ids + 1)"),
    "LlamaAttention": ("key_states, cos, sin)", "key_states, cos, -sin)"),
    "T5Attention": ("position_bias=position_bias", "position_bias=position_bias.roll(1, -1)"),
    "Dinov2Embeddings": ("embeddings, height, width)", "embeddings, height, width).roll(1, 1)"),
}

RECIPES = {
    recipe.name: recipe
    for recipe in [
        Recipe("output", "leaf's output scaled slightly", computes, scale_output, 0.02, True),
        Recipe("output", "parent's output scaled slightly", is_parent, scale_output, 0.02, True),
        Recipe("output", "leaf's output scaled", computes, scale_output, 0.25),
        Recipe("weight", "weight scaled", has_weight, scale_weight, 0.05),
        Recipe("weight", "weight perturbed slightly", is_linear, perturb_weight, 0.02, True),
        Recipe("transpose", "weight transposed", is_square, transpose_weight),
        Recipe("eps", "eps too large", is_norm, set_eps, 0.1),
        Recipe("eps", "eps just too large, in code", is_norm, unseen(set_eps), 0.01, True),
        Recipe("activation", "activation swapped", is_activation, swap_activation),
        Recipe("activation", "quick GELU, in code", is_activation, use_quick_gelu),
        Recipe("mask", "causality flipped", is_attention, flip_causality),
        Recipe("mask", "mask off by one, in code", is_attention, widen_mask, 1),
        Recipe("mask", "mask ignored, in code", is_attention, widen_mask, 1000),
        edited("position", "positions wrong, in code", POSITIONS),
        Recipe("position", "RoPE base wrong", named("RotaryEmbedding"), change_rope_base, 10_000),
        Recipe("position", "buckets wrong", named("T5Attention"), shorten_relative_positions, 20),
        Recipe("attention", "attention scale doubled", is_attention, scale_attention, 1),
        Recipe(
            "attention",
            "attention scale slightly wrong, in code",
            is_attention,
            unseen(scale_attention),
            0.05,
            True,
        ),
        Recipe("bias", "bias zeroed", has_bias, zero_bias),
        Recipe("bias", "bias skipped, in code", has_bias, skip_bias),
        edited("residual", "attention's residual dropped", FIRST_RESIDUAL),
        edited("residual", "MLP's residual dropped", SECOND_RESIDUAL),
        Recipe("overflow", "fp16 overflow to Inf", is_linear, overflow_output, 2),
        Recipe("overflow", "fp16 overflow in a variance", is_norm, overflow_variance),
    ]
}
KINDS = list(dict.fromkeys(recipe.kind for recipe in RECIPES.values()))
