"""Tells a block's linears, norms and scale factors from its other modules and tensors."""

import copy
import itertools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from opscope.int8.attention import QuantizedAttention, projections_of
from opscope.int8.fused.description import Description, Norm, UnfusableError
from opscope.int8.fused.formulas import agree, normalised
from opscope.int8.linear import QuantizedLinear, is_conv1d, weight_rows
from opscope.int8.module import QuantizedModule
from opscope.kernels.transformer import PROJECTIONS
from opscope.ops.choice import FP32
from opscope.torch_private.eager import adopt_children
from opscope.torch_private.modules import children_of

_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12, torch.finfo(torch.float32).eps)

Setting = TypeVar("Setting", bool, int, float)


def linear_sizes(module: nn.Module) -> tuple[int, int] | None:
    """Return the inputs and outputs of a module that is a linear layer and nothing more."""
    cls = type(module)
    if isinstance(module, QuantizedLinear):
        return module.in_features, module.out_features
    if not is_conv1d(cls) and cls.forward is not nn.Linear.forward:
        return None
    outputs, inputs = weight_rows(module).shape
    return inputs, outputs


def opened(module: nn.Module) -> nn.Module:
    """Return the module, or a view in which each `nn.MultiheadAttention` has linears to call."""
    if type(module) is nn.MultiheadAttention:
        if module.bias_k is not None or module.add_zero_attn:
            raise UnfusableError("its attention adds a key of its own")
        return QuantizedAttention(module, FP32, projections_of(module))
    children = {name: c if c is None else opened(c) for name, c in children_of(module).items()}
    if children == children_of(module):
        return module
    view = copy.copy(module)
    adopt_children(view, children)
    return view


def may_narrow(block: nn.Module, described: Description) -> bool:
    """Say whether attention may keep only 12 bits, as its inputs come from products of 8."""
    modules = dict(block.named_modules(remove_duplicate=False))
    paths = (path for role, path in described.linears.items() if role in PROJECTIONS)
    choices = [getattr(modules.get(path), "choice", FP32) for path in paths]
    return described.rotary_argument is None and all(c.precision == "int8" for c in choices)


def settings_named(block: nn.Module, part: str, kind: type[Setting]) -> list[Setting]:
    """List the attributes of the block's modules that have this type, and `part` in their name."""
    attributes = (pair for module in block.modules() for pair in vars(module).items())
    return [value for name, value in attributes if part in name and type(value) is kind]


def cache_layer_of(block: nn.Module) -> int | None:
    return next(iter(settings_named(block, "layer_idx", int)), None)


def is_batch_first(block: nn.Module) -> bool:
    return all(settings_named(block, "batch_first", bool))


def may_be_norm(module: nn.Module) -> bool:
    shapes = [parameter.shape for parameter in module.parameters()]
    if children_of(module) or len(shapes) > 2 or any(len(s) != 1 or not s[0] for s in shapes):
        return False
    return bool(shapes) or "norm" in type(module).__name__.lower()


def is_norm(norm: Norm, module: nn.Module, width: int) -> bool:
    """Try it on rows of each size at which some `eps` would matter."""
    if not may_be_norm(module):
        return False
    size = next((len(parameter) for parameter in module.parameters()), width)
    wave = torch.arange(size, dtype=torch.float32, device="cpu").sin() + 0.5
    x = torch.stack([wave * magnitude for magnitude in (1, 1e-3, 1e-6)])[None]
    try:
        return agree(module.forward(x.clone()), normalised(x, norm, module))
    except Exception:  # It is something else, then.
        return False


def _as_norm(path: str, module: nn.Module, width: int) -> Norm | None:
    epsilons = [*(e for e in settings_named(module, "eps", float) if 0 <= e < 1), *_USUAL_EPS]
    guesses = (
        Norm.model_validate({"path": path, "kind": kind, "eps": eps, "weight_offset": offset})
        for eps, offset, kind in itertools.product(epsilons, (0.0, 1.0), ("layer", "rms"))
    )
    return next((norm for norm in guesses if is_norm(norm, module, width)), None)


class Parts:
    """Accounts for every tensor of the modules that ran. One left over might be zero only now."""

    def __init__(self, block: nn.Module, called: Sequence[str], width: int) -> None:
        modules = {path: block.get_submodule(path) for path in ("", *called)}
        found = (_as_norm(path, m, width) for path, m in modules.items() if may_be_norm(m))
        self.norms = [norm for norm in found if norm is not None]
        if len(self.norms) not in (2, 4):
            raise UnfusableError(f"it calls {len(self.norms)} LayerNorms or RMSNorms, not 2")

        self.factors: list[str] = []
        limits = [window for window in settings_named(block, "window", int) if window > 0]
        for path, module in modules.items():
            is_known = isinstance(module, QuantizedModule) or linear_sizes(module)
            if is_known or any(norm.path == path for norm in self.norms):
                continue
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.shape != (width,):
                    raise UnfusableError(f"the native block has no use for its parameter {name}")
                self.factors.append(name)
            for name, buffer in module.named_buffers(path, recurse=False):
                if buffer.numel() > 1:
                    limits.append(_causal_mask_size(name, buffer))
        if len(self.factors) not in (0, 2):
            raise UnfusableError(f"the native block has no use for its parameter {self.factors[0]}")
        self.most_keys = min(limits, default=None)


def _causal_mask_size(name: str, buffer: torch.Tensor) -> int:
    square = buffer.squeeze()
    if square.ndim == 2 and len(square) == square.shape[1]:
        shown = square == square[0, 0]
        if torch.equal(shown, torch.ones_like(shown).tril()):
            return len(square)
    raise UnfusableError(f"the native block has no use for its buffer {name}")
