"""Finds the ops of a model that can be swapped, and says why the others cannot."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.utils import parametrize

from opscope.int8.conv import shape_of
from opscope.int8.linear import is_conv1d, weight_rows
from opscope.int8.lookalikes import acts_as_linear, multiplier_of
from opscope.int8.module import QuantizedModule
from opscope.int8.weights import is_smoothed, is_static
from opscope.kernels.product import FLOAT_DTYPES
from opscope.kernels.strided import PLAIN_TYPES
from opscope.ops.choice import Choice
from opscope.torch_private.quantized import has_hooks, has_own_convolution

Kind = Literal["linear", "conv", "embedding", "attention"]

_KINDS: dict[type, Kind] = {
    nn.Linear: "linear",
    nn.Conv1d: "conv",
    nn.Conv2d: "conv",
    nn.Embedding: "embedding",
    nn.MultiheadAttention: "attention",
}
_WITHOUT_KERNELS = (
    *(nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.Bilinear, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase),
)
# What a subclass has for its own use, or for making its weights.
_UNUSED = re.compile(r"^_|init|reset")
_KEPT = ("weight", "bias", "in_proj_weight", "out_proj", "parametrizations")


@dataclass(frozen=True)
class Candidate:
    # Every name of the module, of which a shared one has several.
    paths: tuple[str, ...]
    kind: Kind
    module: nn.Module
    inputs: int
    outputs: int
    parameters: int

    @property
    def path(self) -> str:
        return self.paths[0]

    def refusal(self, choice: Choice) -> str | None:
        return refusal(self.module, choice)


@dataclass(frozen=True)
class Survey:
    ops: dict[str, Candidate]
    skipped: dict[str, str]


def survey(model: nn.Module) -> Survey:
    names: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(path)
    found = Survey({}, {})
    # torch's attention reads its out_proj's weight and never calls it.
    inside_attention = {m.out_proj for m in names if isinstance(m, nn.MultiheadAttention)}
    for module, paths in names.items():
        if isinstance(module, _WITHOUT_KERNELS):
            found.skipped[paths[0]] = f"there is no INT8 kernel for a {type(module).__name__}"
        elif isinstance(module, QuantizedModule):
            found.skipped[paths[0]] = "it is quantised already"
        elif module not in inside_attention and (base := _base_of(module)):
            if reason := _obstacle(module, base):
                found.skipped[paths[0]] = reason
            else:
                kind, size = kind_of(module), sum(p.numel() for p in module.parameters())
                found.ops[paths[0]] = Candidate(tuple(paths), kind, module, *_sizes(module), size)
    return found


def _base_of(module: nn.Module) -> type | None:
    return next((cls for cls in type(module).__mro__ if cls in _KINDS or is_conv1d(cls)), None)


def kind_of(module: nn.Module) -> Kind:
    if (base := _base_of(module)) is None:
        raise TypeError(f"a {type(module).__name__} cannot be quantised")
    return _KINDS.get(base, "linear")


def _sizes(module: Any) -> tuple[int, int]:
    match kind_of(module):
        case "linear":
            outputs, inputs = weight_rows(module).shape
            return inputs, outputs
        case "conv":
            return module.in_channels, module.out_channels
        case "embedding":
            return module.num_embeddings, module.embedding_dim
        case "attention":
            return module.embed_dim, module.embed_dim


def _obstacle(module: Any, base: Any) -> str | None:
    if any(nn.parameter.is_lazy(p) for p in module.parameters()):
        return "it is lazy, and has not run yet"
    if "forward" in vars(module) or not _computes_as(module, base):
        return f"{type(module).__name__} has a forward of its own"
    if lost := _additions(module, base):
        return f'it has "{lost[0]}", which a swap would lose'
    if has_hooks(module):
        return "it has forward hooks, which a swap would lose"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm makes it rewrite its weight as it runs"
    if base is nn.MultiheadAttention:
        if module.bias_k is not None or module.add_zero_attn:
            return "it has add_bias_kv or add_zero_attn"
    elif not parametrize.is_parametrized(module) and set(module.state_dict()) - {"weight", "bias"}:
        return "it holds tensors besides its weight and bias"
    return next(filter(None, map(_weight_obstacle, module.parameters())), None)


def _computes_as(module: Any, base: Any) -> bool:
    if base is nn.Embedding:
        return multiplier_of(module) is not None
    if base is nn.Linear:
        return acts_as_linear(module)
    return type(module).forward is base.forward and not has_own_convolution(module, base)


def _additions(module: nn.Module, base: type) -> list[str]:
    """List the submodules, methods and properties that the model may use, and a swap lacks."""
    cls = type(module)
    names = [
        *(name for name, _ in module.named_children()),
        *(name for name in dir(cls) if not hasattr(base, name) and not _UNUSED.search(name)),
    ]
    return [name for name in names if name not in _KEPT]


def _weight_obstacle(weight: torch.Tensor) -> str | None:
    if type(weight) not in PLAIN_TYPES or weight.layout != torch.strided:
        return "its weight is not an ordinary tensor"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {str(weight.dtype).removeprefix('torch.')}"
    if not (weight.is_cpu or weight.is_meta):
        return f"its weight is on {weight.device}, and the engine runs on the CPU"
    return None if weight.numel() else "its weight is empty"


def refusal(module: Any, choice: Choice) -> str | None:
    """Say why a choice does not apply to an op, if it does not."""
    if choice.precision not in ("int8", "weight_only"):
        return None
    has_grouped_inputs = (
        choice.precision == "int8"
        and choice.activation_granularity == "per_group"
        and not is_static(choice)
    )
    if kind_of(module) == "conv":
        has_groups = has_grouped_inputs or choice.weight_granularity == "per_group"
        if has_groups and not shape_of(module).is_pointwise:
            return "only a plain 1x1 convolution has per-group scales"
        if is_smoothed(choice) and module.groups > 1:
            return "a grouped convolution cannot be smoothed"
    return None
