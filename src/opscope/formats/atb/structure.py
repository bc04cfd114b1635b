"""info/layer and info/model: ops as nested nodes, joined by the names of their tensors."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.formats.atb.layout import Row, id_and_names
from opscope.formats.atb.output import Output
from opscope.formats.atb.placed import PlacedOp


@dataclass(slots=True)
class _Node:
    name: str
    type: str
    arguments: str | None = None
    inputs: list[Hashable] = field(default_factory=list)
    outputs: list[Hashable] = field(default_factory=list)
    children: "dict[str, _Node]" = field(default_factory=dict)
    recorded: bool = False


class Structure:
    """The info files of one process. A layer is described as it was when first recorded."""

    def __init__(self, info: Path, process: str, output: Output) -> None:
        self._info = info
        self._process = process
        self._output = output
        self._layers: set[str] = set()
        self._models: dict[str, _Node] = {}

    def add(self, model_name: str, ops: list[PlacedOp]) -> None:
        model = self._models.setdefault(model_name, _Node(model_name, model_name))
        new = [op for op in ops if op.place.layer not in model.children]
        layers = {op.place.layer for op in new if not op.is_loose_kernel}
        if model.children and not layers:
            return
        for op in new:
            _insert(model, op)
        for layer in layers - self._layers:
            node = model.children[layer]
            self._save("layer", node.name, _describe_outermost(node))
        self._layers |= layers

        # This is written again if more layers come, as T5's decoder does after its encoder.
        _find_ends(model)
        graph = _describe_outermost(model)
        del graph["opName"], graph["opType"], graph["param"]
        self._save("model", model_name, {"modelName": model_name, **graph})

    def _save(self, kind: str, name: str, content: Row) -> None:
        file = self._info / kind / self._process / f"{name}.json"
        self._output.replace(file, json.dumps(content, separators=(",", ":")))


def _insert(model: _Node, op: PlacedOp) -> None:
    node, folders = model, op.place.folder.split("/")
    for depth, folder in enumerate(folders, 1):
        if folder not in node.children:
            id, names = id_and_names("/".join(folders[:depth]))
            node.children[folder] = _Node(f"{names[-1]}_{id}", names[-1])
        node = node.children[folder]
    if not node.recorded:
        node.recorded, node.arguments = True, op.row["arguments"]
        node.inputs, node.outputs = _edges(op.inputs), _edges(op.outputs)


def _edges(rows: Iterable[Row]) -> list[Hashable]:
    return [
        object() if row["checksum"] is None else (row["checksum"], row["dtype"], *row["shape"])
        for row in rows
    ]


def _find_ends(model: _Node) -> None:
    """Take what no node made as the model's inputs, and the last node's outputs as its own."""
    seen: set[Hashable] = set()
    model.inputs = []
    for node in model.children.values():
        model.inputs += [edge for edge in dict.fromkeys(node.inputs) if edge not in seen]
        seen.update(node.inputs, node.outputs)
        model.outputs = node.outputs


def _describe_outermost(node: _Node) -> Row:
    inputs = [f"{node.name}_input_{i}" for i in range(len(node.inputs))]
    return _describe(node, inputs, [f"{node.name}_output_{i}" for i in range(len(node.outputs))])


def _describe(node: _Node, inputs: list[str], outputs: list[str]) -> Row:
    names = dict(zip([*node.outputs, *node.inputs], [*outputs, *inputs], strict=True))
    internal: list[str] = []

    def name(edge: Hashable) -> str:
        if edge not in names:
            names[edge] = f"{node.name}_internal_{len(internal)}"
            internal.append(names[edge])
        return names[edge]

    children = [
        _describe(child, list(map(name, child.inputs)), list(map(name, child.outputs)))
        for child in node.children.values()
    ]
    lists: dict[str, list[Any]] = {
        "inTensors": inputs,
        "outTensors": outputs,
        "internalTensors": internal,
        "nodes": children,
    }
    head = {"opName": node.name, "opType": node.type, "param": json.loads(node.arguments or "{}")}
    return head | {key: items for key, items in lists.items() if items}
