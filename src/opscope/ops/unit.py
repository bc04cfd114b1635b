"""A module's fixed place in its model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.ops.quantised import emulated

# A container is the root, or anything else above the layers.
Level = Literal["container", "layer", "module"]


@dataclass(eq=False, slots=True)
class Unit:
    path: str
    type_name: str
    parent: "Unit | None"
    # A weak reference to the module, wrappers stripped: a model must be free to die.
    module: Callable[[], Any] = lambda: None
    children: "list[Unit]" = field(default_factory=list)
    # What `forward` calls its positional arguments; there is always a first.
    argument_names: tuple[str, ...] = ("0",)
    callable: bool = True
    compiled: bool = False
    # What it computes in, where its tensors do not show that; see quantised.py.
    hidden_format: str | None = None
    level: Level = "module"
    # ATB's positional alias, as "2_0_1". Containers, and lists such as ModuleList, have none.
    id: str | None = None
    # Kernels are numbered after this many submodules, so that no id depends on the depth.
    id_count: int = 0
    # The position in its stack of the block that this is, or is in.
    layer_number: int | None = None
    # Forward calls so far, observed or not, and the newest round that has been counted.
    executions: int = 0
    last_round: int = -1

    def walk(self) -> "Iterator[Unit]":
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> "Iterator[Unit]":
        """Yield this unit and then each that holds it."""
        unit: Unit | None = self
        while unit is not None:
            yield unit
            unit = unit.parent

    def describe(self) -> dict[str, Any]:
        hidden = self.hidden_format or emulated.get(id(self.module()))
        return {
            "path": self.path,
            "type": self.type_name,
            "parent": self.parent.path if self.parent else None,
            "level": self.level,
            "id": self.id,
            "layer_number": self.layer_number,
            "compiled": self.compiled,
        } | ({"hidden_format": hidden} if hidden else {})


def units_from(model: list[dict[str, Any]]) -> dict[str, Unit]:
    """Rebuild, by path, the units that `describe` put in a run."""
    units: dict[str, Unit] = {}
    for entry in model:
        units[entry["path"]] = Unit(
            entry["path"],
            entry["type"],
            units.get(entry["parent"]),
            compiled=entry.get("compiled", False),
            hidden_format=entry.get("hidden_format"),
            level=entry["level"],
            id=entry["id"],
            layer_number=entry.get("layer_number"),
        )
    return units
