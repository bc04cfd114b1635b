"""Reads a flat ggml graph as the nested calls that Hugging Face's model would have made."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.formats.ggml.dump_wire import Graph, Tensor
from opscope.formats.ggml.names import Node, is_llama_family, is_weight, paths_of, units_of
from opscope.ops.unit import Unit

# Others, such as Gemma and Granite, have the same weights but scale what passes between them.
FAMILY = ("llama", "qwen2", "qwen3")
_WRITES = ("SET_ROWS", "CPY")
_ROPE_OF_NEIGHBOURS = 0
# What Hugging Face calls a module's first argument.
_ARGUMENTS = {
    "CausalLM": "input_ids",
    "Model": "input_ids",
    "MLP": "x",
    **dict.fromkeys(("DecoderLayer", "Attention", "RMSNorm"), "hidden_states"),
}


class Slot(NamedTuple):
    """One of a call's tensors."""

    role: str
    key: str | None  # a parameter's name, or an argument's
    tensor: int  # its number in the graph
    shape: tuple[int, ...]
    # The size of the heads whose channels are to be put in Hugging Face's order, or 0.
    head_size: int = 0
    # Tokens and positions, which PyTorch has as int64.
    is_index: bool = False


@dataclass(eq=False)
class Call:
    unit: Unit
    kernel: str | None
    parent: "Call | None"
    number: int  # among the calls of this module, or of this kernel in this module
    # The first and the last node in it.
    first: int
    last: int
    arguments: dict[str, Any] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)


class Outline:
    """All that follows from a graph's description alone."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = tensors = graph.tensors()
        nodes = [Node(t.name, t.op, [tensors[s].name for s in t.sources]) for t in tensors if t.op]
        self.is_llama = graph.architecture in FAMILY and is_llama_family(nodes)
        paths = paths_of(nodes, self.is_llama)
        self.units = units_of(paths)
        self.weights = {n for n, t in enumerate(tensors) if not t.op and is_weight(t.name)}

        rope = next((t for t in tensors if t.op == "ROPE"), None)
        lookups = (t for t in tensors if t.op == "GET_ROWS" and t.sources[0] in self.weights)
        self.tokens = next((t.sources[1] for t in lookups), None)
        self.positions = rope.sources[1] if rope else None
        is_permuted = self.is_llama and rope and _integers(rope)[2] == _ROPE_OF_NEIGHBOURS
        self._head_size = rope.sizes[0] if rope and is_permuted else 0

        # In the order in which they start.
        self.calls = list(self._nest(paths))
        # The coarsest format in each module's own code, where that is not float32.
        self.precisions: dict[str, str] = {}
        # The modules that add up a term per token in float16, as flash attention does on the CPU.
        self.sum_in_float16: set[str] = set()
        for call in self.calls:
            if call.kernel is None:
                call.slots[:0] = self._borders(call)
            else:
                self._describe_kernel(call)

    def is_whole_cache(self, index: int) -> bool:
        """Say whether a tensor spans the KV cache, rather than the part that attention reads."""
        tensor = self.tensors[index]
        return tensor.name.startswith("cache_") and tensor.op in ("", "RESHAPE", *_WRITES)

    def _nest(self, paths: Sequence[str]) -> Iterator[Call]:
        counts: Counter[tuple[str, str | None]] = Counter()
        running: list[Call] = []

        def start(unit: Unit, kernel: str | None, node: int) -> Call:
            counts[unit.path, kernel] += 1
            parent = running[-1] if running else None
            return Call(unit, kernel, parent, counts[unit.path, kernel] - 1, node, node)

        for node, path in enumerate(paths):
            around = [unit for unit in self.units[path].lineage() if unit.callable][::-1]
            while running and running[-1].unit not in around:
                running.pop()
            for unit in around[len(running) :]:
                running.append(start(unit, None, node))
                yield running[-1]
            for call in running:
                call.last = node
            yield start(around[-1], self.tensors[node].op, node)

    def _borders(self, call: Call) -> Iterator[Slot]:
        unit, inside = call.unit, range(call.first, call.last + 1)
        sources = [source for node in inside for source in self.tensors[node].sources]
        key: str | None = _ARGUMENTS.get(unit.type_name, "input")
        if self.tokens is not None and self.tokens in sources:
            key = key if unit.parent else "input_ids"
            yield Slot("input", key, self.tokens, self.tensors[self.tokens].shape(2), 0, True)
            if unit.parent is None and self.is_llama and self.positions is not None:
                shape = self.tensors[self.positions].shape(2)
                yield Slot("input", "position_ids", self.positions, shape, 0, True)
        elif given := [s for s in sources if s < call.first]:
            yield Slot("input", key, given[0], self._activation_shape(unit, given[0]))

        last, key = call.last, {"Attention": "0", "Model": "last_hidden_state"}.get(unit.type_name)
        if unit.parent is None:
            # Samplers may have nodes after the head's, and a model that embeds has no head.
            heads = (c.last for c in self.calls if c.unit.path in ("lm_head", "output"))
            last, key = next(heads, -1), "logits"
        if last >= 0:
            shape = self._activation_shape(unit, last)
            yield Slot("output", key, last, shape, self._head_size_in(unit))

    def _activation_shape(self, unit: Unit, index: int) -> tuple[int, ...]:
        """Put a batch of one in front of the tokens."""
        is_per_head = unit.path.endswith(("q_norm", "k_norm"))
        return (1, *self.tensors[index].shape(3 if is_per_head else 2))

    def _head_size_in(self, unit: Unit) -> int:
        return self._head_size if unit.path.endswith(("q_proj", "k_proj")) else 0

    def _describe_kernel(self, call: Call) -> None:
        node, module, unit = self.tensors[call.first], call.parent, call.unit
        assert module is not None
        for role, indices in (("input", node.sources), ("output", [call.first])):
            for index in indices:
                tensor = self.tensors[index]
                call.slots.append(Slot(role, tensor.name, index, tensor.shape()))
        call.arguments = _arguments(node)
        module.arguments |= call.arguments

        for index in (source for source in node.sources if source in self.weights):
            weight = self.tensors[index]
            if not weight.name.startswith("rope_"):
                name, shape = weight.name.rpartition(".")[2], weight.shape()
                module.slots.append(Slot("parameter", name, index, shape, self._head_size_in(unit)))
                if weight.type != "f32":
                    self.precisions[unit.path] = weight.type
        if node.op in ("MUL_MAT", "FLASH_ATTN_EXT"):
            self._note_cache(unit.path, [self.tensors[source] for source in node.sources])
        if node.op == "FLASH_ATTN_EXT" and self.tensors[node.sources[2]].type == "f16":
            self.sum_in_float16.add(unit.path)

    def _note_cache(self, path: str, sources: list[Tensor]) -> None:
        known = self.precisions.get(path, "f32").removesuffix("-cache")
        kinds = [tensor.type for tensor in sources if tensor.name.startswith("cache_")]
        if kinds and (kind := min(known, *kinds, key=_digits)) != "f32":
            self.precisions[path] = f"{kind}-cache"


def _digits(kind: str) -> int:
    """A quantised type's name begins with its bits, as `q4_0` does."""
    bits = next((int(letter) for letter in kind if letter.isdecimal()), 1)
    return {"bf16": 9, "f16": 11, "f32": 24}.get(kind, bits)


def _integers(node: Tensor) -> tuple[int, ...]:
    return struct.unpack("=16i", node.params)


def _arguments(node: Tensor) -> dict[str, Any]:
    """Return the scalars that a converter can get wrong, under Hugging Face's names."""
    # Seven digits give back what was typed, as 1e-05.
    reals = [float(f"{real:.7g}") for real in struct.unpack("=16f", node.params)]
    if not any(node.params):
        return {}
    if node.op == "RMS_NORM":
        return {"variance_epsilon": reals[0]}
    if node.op in ("SOFT_MAX", "FLASH_ATTN_EXT"):
        return {"scaling": reals[0]}
    if node.op == "ROPE":
        return {"rope_dims": _integers(node)[1], "rope_theta": reals[5], "rope_scale": reals[6]}
    return {}
