"""Which modules are linear layers, and whether their GEMMs can be taken over."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from opscope.kernels.strided import PLAIN_TYPES
from opscope.ops.tree import parameters_in
from opscope.ops.unit import Unit
from opscope.precision.control import megatron
from opscope.precision.control.names import name_of
from opscope.precision.rules.matching import GENERATED_PREFIX, LayerName
from opscope.torch_private.memory import local_shard


@dataclass(frozen=True)
class Kind:
    """A class of linear layers."""

    # Its weights, each of which is a layer. Any that a module lacks are passed over.
    weights: tuple[str, ...] = ("weight",)
    # For a class that multiplies out of sight: what to call instead of its `method`, while a rule
    # changes its numbers.
    stand_in: Callable[..., Any] | None = None
    method: str = "forward"
    # For a class with collectives inside. Its products hold partial sums and gathered copies, so
    # it is logged from outside, and this names the tensors that several ranks then have alike.
    repeated: Callable[[Any], tuple[str, ...]] | None = None


registered: dict[type, Kind] = {}
_PARALLEL = Kind(stand_in=megatron.product, method=megatron.METHOD)
# By package and class, so that none has to be imported.
_KNOWN = {
    ("torch", "Linear"): Kind(),
    ("torch", "MultiheadAttention"): Kind(
        ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    ),
    ("transformers", "Conv1D"): Kind(),
    ("megatron", "ColumnParallelLinear"): replace(_PARALLEL, repeated=megatron.repeated_by_column),
    ("megatron", "RowParallelLinear"): replace(_PARALLEL, repeated=megatron.repeated_by_row),
}
_EXPERTS = Kind(("gate_up_proj", "up_proj", "down_proj"))
_QUANTISERS = ("transformer_engine", "torchao", "bitsandbytes")


@dataclass(frozen=True, eq=False)
class Layer(LayerName):
    weight: str = "weight"
    kind: Kind | None = None  # None if its GEMMs are not under control.
    obstacle: str = ""

    def current_weight(self) -> Tensor | None:
        """Ask the module each time, since FSDP swaps it. A computed weight is not looked up."""
        return dict(parameters_in(self.unit)).get(self.weight)


def find_layers(units: Iterable[Unit]) -> list[Layer]:
    layers: list[Layer] = []
    for unit in units:
        for weight, kind, obstacle in _weights_of(unit):
            inner = re.sub(r"_?weight$", "", weight)
            path = ".".join(part for part in (unit.path, inner) if part)
            generated = f"{GENERATED_PREFIX}{len(layers) + 1}"
            name = name_of(unit, path) or generated
            layers.append(Layer(unit, path, name, generated, weight, kind, obstacle))
    return layers


def _weights_of(unit: Unit) -> Iterator[tuple[str, Kind | None, str]]:
    module, parameters = unit.module(), dict(parameters_in(unit))
    if module is None:
        return
    classes = type(module).__mro__
    kind = next((registered[cls] for cls in classes if cls in registered), None)
    if kind is None:
        quantiser = next((p for p in map(_package, classes) if p in _QUANTISERS), None)
        weight = parameters.get("weight")
        if quantiser and any(p.dim() >= 2 for p in parameters.values()):
            yield "weight", None, f"{unit.type_name} is {quantiser}'s own layer"
            return
        if weight is not None and type(weight) not in PLAIN_TYPES and local_shard(weight) is None:
            yield "weight", None, f"its weight is a {type(weight).__name__}"
            return
        kind = next(filter(None, (_KNOWN.get((_package(c), c.__name__)) for c in classes)), None)
    if kind is None and "down_proj" in parameters:
        kind = _EXPERTS
    if kind is not None:
        # The one weight of a plain layer may be computed, or be handed to it in each call.
        names = [name for name in kind.weights if name in parameters or len(kind.weights) == 1]
        yield from ((name, kind, "") for name in names)
    elif obstacle := _obstacle(unit, module, parameters.get("weight")):
        yield "weight", None, obstacle


def _obstacle(unit: Unit, module: nn.Module, weight: Tensor | None) -> str | None:
    if weight is None or weight.dim() < 2 or re.search("Embed|Norm", unit.type_name):
        return None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return None
    if hasattr(module, "kernel_size"):
        return f"{unit.type_name} is a convolution"
    return f"{unit.type_name} is not registered; see opscope.register_linear"


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
