"""Gives a ggml graph's nodes the paths of Hugging Face's modules, so that an op has one name.

Nodes' own names are few and ambiguous. Weights' names are fixed by the GGUF format, so a node that
reads a weight is placed by it, and the others by the weights that were read before them.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opscope.ops.layers import assign_layers
from opscope.ops.unit import Unit


class Node(NamedTuple):
    name: str  # as "Qcur-3"
    op: str  # as "MUL_MAT"
    sources: Sequence[str]  # the names of what it reads


class _Module(NamedTuple):
    path: str
    type_name: str
    # Whose code runs after it.
    then: str


# By the weight's name in GGUF, in the order in which Hugging Face defines the modules.
_IN_BLOCK = {
    "attn_q": _Module(".self_attn.q_proj", "Linear", ".self_attn"),
    "attn_k": _Module(".self_attn.k_proj", "Linear", ".self_attn"),
    "attn_v": _Module(".self_attn.v_proj", "Linear", ".self_attn"),
    "attn_output": _Module(".self_attn.o_proj", "Linear", ""),
    "attn_q_norm": _Module(".self_attn.q_norm", "RMSNorm", ".self_attn"),
    "attn_k_norm": _Module(".self_attn.k_norm", "RMSNorm", ".self_attn"),
    "ffn_gate": _Module(".mlp.gate_proj", "Linear", ".mlp"),
    "ffn_up": _Module(".mlp.up_proj", "Linear", ".mlp"),
    "ffn_down": _Module(".mlp.down_proj", "Linear", ""),
    "attn_norm": _Module(".input_layernorm", "RMSNorm", ".self_attn"),
    "ffn_norm": _Module(".post_attention_layernorm", "RMSNorm", ".mlp"),
}
_OUTSIDE = {
    "token_embd": _Module("model.embed_tokens", "Embedding", "model"),
    "output_norm": _Module("model.norm", "RMSNorm", ""),
    "output": _Module("lm_head", "Linear", ""),
}
_WEIGHT = re.compile(r"(?:blk\.(\d+)\.)?(.+)\.(?:weight|bias)")
_BLOCK = re.compile(r"(?:model\.layers|blk)\.\d+")
_NORMS = ("RMS_NORM", "NORM")


def plain_name(name: str) -> str:
    """The scheduler calls its copy of a tensor on another back end `CUDA0#name#0`."""
    return name.split("#")[1] if name.count("#") == 2 else name


def is_weight(name: str) -> bool:
    return _WEIGHT.fullmatch(plain_name(name)) is not None


def is_llama_family(nodes: Sequence[Node]) -> bool:
    """Say whether the graph has the weights of a Llama, a Mistral or a Qwen, and no others."""
    found = {pair for node in nodes for pair in _weights_of(node)}
    are_known = all(weight in (_IN_BLOCK if block else _OUTSIDE) for block, weight in found)
    return are_known and {"attn_q", "ffn_gate"} <= {weight for _, weight in found}


def paths_of(nodes: Sequence[Node], as_llama: bool | None = None) -> list[str]:
    """Return the path of each node of a whole graph, as `model.layers.3.self_attn.q_proj`.

    Outside the Llama family, the paths are GGUF's own, as `blk.3.attn_qkv`.
    """
    as_llama = is_llama_family(nodes) if as_llama is None else as_llama
    paths: list[str] = []
    current = "model" if as_llama else ""
    for position, node in enumerate(nodes):
        weight = next(iter(_weights_of(node)), None)
        if weight is None:
            paths.append(current)
            continue
        module = _module_of(node, *weight, as_llama)
        # A norm is two nodes, and only the second has the weight.
        if node.op == "MUL" and position and nodes[position - 1].op in _NORMS:
            paths[-1] = module.path
        paths.append(module.path)
        current = module.then
    return paths


def layer_of(path: str) -> str:
    """Return the block that a path is in or, outside any, the path itself."""
    block = _BLOCK.match(path)
    return block[0] if block else path


def units_of(paths: Iterable[str]) -> dict[str, Unit]:
    """Build the model's tree, with the levels and ids that Hugging Face's model has."""
    types = dict.fromkeys(paths, "")
    if _OUTSIDE["token_embd"].path in types or "model.layers.0" in types:
        types = _llama_types(types)
    units = {"": Unit("", types.get("", ""), None)}
    for path in types:
        parts, parent = path.split("."), units[""]
        for inner in (".".join(parts[: count + 1]) for count in range(len(parts))):
            if inner not in units:
                is_list = inner in ("model.layers", "blk")
                units[inner] = Unit(inner, types.get(inner, ""), parent, callable=not is_list)
                parent.children.append(units[inner])
            parent = units[inner]
    assign_layers(units[""])
    return {unit.path: unit for unit in units[""].walk()}


def _llama_types(paths: dict[str, str]) -> dict[str, str]:
    types = {"": "CausalLM", "model": "Model", "model.embed_tokens": "Embedding"}
    for block in filter(_BLOCK.fullmatch, dict.fromkeys(map(layer_of, paths))):
        types |= {"model.layers": "ModuleList", block: "DecoderLayer"}
        types |= {f"{block}.self_attn": "Attention", f"{block}.mlp": "MLP"}
        types |= {
            block + m.path: m.type_name for m in _IN_BLOCK.values() if block + m.path in paths
        }
        # ggml fuses this and the rotary embedding into other nodes, but they take up ids.
        types[f"{block}.mlp.act_fn"] = "SiLU"
    types |= {"model.norm": "RMSNorm", "model.rotary_emb": "RotaryEmbedding", "lm_head": "Linear"}
    return types | {path: "" for path in paths if path not in types}


def _weights_of(node: Node) -> list[tuple[str | None, str]]:
    """List each weight's block number and name. RoPE's table of frequencies is no module's."""
    found = (_WEIGHT.fullmatch(plain_name(source)) for source in node.sources)
    return [(match[1], match[2]) for match in found if match and not match[2].startswith("rope_")]


def _module_of(node: Node, number: str | None, weight: str, as_llama: bool) -> _Module:
    if weight == "token_embd" and node.op == "MUL_MAT":  # It is tied to the head.
        weight = "output"
    if number is None:
        return _OUTSIDE[weight] if as_llama else _Module(weight, "", "")
    if not as_llama:
        return _Module(f"blk.{number}.{weight}", "", f"blk.{number}")
    block, module = f"model.layers.{number}", _IN_BLOCK[weight]
    return _Module(block + module.path, module.type_name, block + module.then)
