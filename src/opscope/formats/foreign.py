"""What it takes to present any other tool's files as a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opscope.inputs.limits import MAX_NESTING
from opscope.messages import counted, printable
from opscope.ops.layers import assign_layers
from opscope.ops.unit import Unit
from opscope.store.schema import FORMAT_NAME, FORMAT_VERSION, SCHEMAS

Row = dict[str, Any]

_SHOWN_NOTICES = 20


def foreign_manifest(source_format: str, model: list[Row]) -> Row:
    return {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "kind": "dump",
        "source_format": source_format,
        "launch": None,
        "created": None,
        "command": [],
        "versions": {},
        "hardware": {},
        "numbers": dict.fromkeys(SCHEMAS, "measured"),
        "model": model,
    }


def foreign_record(rank: int, pid: int | None, notices: Iterable[str], model: list[Row]) -> Row:
    shown = list(dict.fromkeys(notices))
    if (more := len(shown) - _SHOWN_NOTICES) > 0:
        shown[_SHOWN_NOTICES:] = [f"and {counted(more, 'more problem')} in rank {rank}"]
    return {
        "rank": rank,
        "pid": pid,
        "status": "complete",
        "notices": list(map(printable, shown)),
        "unmatched": {},
        "model": model,
    }


def lineage(path: str) -> list[str]:
    """List the paths from the root's down to this one: "", "a", "a.b"."""
    parts = path.split(".", MAX_NESTING)
    return list(dict.fromkeys(".".join(parts[:count]) for count in range(len(parts) + 1)))


def model_tree(types: Mapping[str, str]) -> list[Row]:
    """Describe the modules that were called, and those around them, whose type is unknown: ""."""
    units = {"": Unit("", types.get("", ""), None)}
    for called in types:
        parent = units[""]
        for path in lineage(called):
            if path not in units:
                units[path] = Unit(path, types.get(path, ""), parent, callable=path in types)
                parent.children.append(units[path])
            parent = units[path]
    assign_layers(units[""])
    # An id follows the order in which modules were defined, which no dump shows.
    return [unit.describe() | {"id": None} for unit in units[""].walk()]


def order_of_events(ops: Iterable[Row], tensors: Sequence[Row]) -> list[int]:
    """Return the positions of `tensors`, each op's children coming after its inputs."""
    last_inside: dict[int, int] = {}
    for op in sorted(ops, key=lambda op: -op["op"]):
        last = last_inside.setdefault(op["op"], op["op"])
        if op["parent"] is not None:
            last_inside[op["parent"]] = max(last, last_inside.get(op["parent"], last))

    def moment(position: int) -> tuple[int, int, int]:
        op: int = tensors[position]["op"]
        return (
            (op, 0, 0)
            if tensors[position]["role"] == "input"
            else (last_inside.get(op, op), 1, -op)
        )

    return sorted(range(len(tensors)), key=moment)
