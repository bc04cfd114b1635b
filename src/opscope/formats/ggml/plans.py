"""What all the rounds of one graph share: its model, and its nodes' names, shapes and costs."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.formats.ggml import costs, names
from opscope.formats.ggml.spool import GraphNode
from opscope.store.schema import SCHEMAS


@dataclass(frozen=True)
class Plan:
    root: str
    tokens: int | None
    # The columns of `spans` that never change, with a row for the round and then one per node.
    spans: pa.RecordBatch
    # For the same rows; -1 where unknown.
    flops: NDArray[np.int64]
    moved_bytes: NDArray[np.int64]
    bytes_when_fused: NDArray[np.int64]


class Models:
    """The models of one process. The second has paths that begin with `model2`, and so on."""

    def __init__(self) -> None:
        self._roots: dict[object, str] = {}
        self._paths: dict[str, dict[str, None]] = {}

    def plan(self, nodes: list[GraphNode]) -> Plan:
        paths = names.paths_of(
            [names.Node(n.result.name, n.op, [s.name for s in n.sources]) for n in nodes]
        )
        products = [
            node
            for node in nodes
            if node.op in costs.MATRIX_PRODUCTS and names.is_weight(node.sources[0].name)
        ]
        root = self._root_of(products, paths)
        self._paths.setdefault(root, {}).update(dict.fromkeys(paths))
        flops = (costs.flops_of(node) for node in nodes)
        when_fused = (costs.bytes_when_fused(b, a) for a, b in itertools.pairwise(nodes))
        return Plan(
            root,
            products[0].result.shape[1] if products else None,
            _fixed_columns(nodes, paths, root),
            np.array([-1, *(-1 if count is None else count for count in flops)]),
            np.array([-1, *map(costs.moved_bytes_of, nodes)]),
            np.array([0, 0, *when_fused]),
        )

    def path_count(self) -> int:
        return sum(map(len, self._paths.values()))

    def describe(self) -> list[dict[str, Any]]:
        return [
            unit.describe()
            | {
                "path": _under(root, unit.path),
                "parent": _under(root, unit.parent.path) if unit.parent else None,
            }
            for root, paths in self._paths.items()
            for unit in names.units_of(paths).values()
        ]

    def _root_of(self, products: list[GraphNode], paths: list[str]) -> str:
        if not products:  # It shifts a cache, say.
            return ""
        # Not by context or address: llama-bench makes a new context for each of its tests.
        weight = products[0].sources[0]
        blocks = {layer for path in paths if (layer := names.layer_of(path)) != path}
        key = names.plain_name(weight.name), weight.dtype, weight.shape, len(blocks)
        return self._roots.setdefault(key, f"model{len(self._roots) + 1}" if self._roots else "")


def _under(root: str, path: str) -> str:
    return f"{root}.{path}" if root and path else root or path


def _fixed_columns(nodes: list[GraphNode], paths: list[str], root: str) -> pa.RecordBatch:
    counts: Counter[tuple[str, str]] = Counter()
    rows: list[dict[str, Any]] = [{"path": root, "layer": root, "call": 0}]
    for position, ((op, result, sources), path) in enumerate(zip(nodes, paths, strict=True)):
        rows.append(
            {
                "path": _under(root, path),
                "layer": _under(root, names.layer_of(path)),
                "call": counts[path, op],
                "kernel": op,
                "node": position,
                "name": result.name,
                "input_shapes": [source.shape for source in sources],
                "input_dtypes": [source.dtype for source in sources],
                "output_shapes": [result.shape],
                "output_dtypes": [result.dtype],
            }
        )
        counts[path, op] += 1
    return pa.RecordBatch.from_pylist(rows, pa.schema(map(SCHEMAS["spans"].field, rows[-1])))
