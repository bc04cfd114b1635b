"""Gives each op its folder, from its id and the model tree."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from opscope.errors import InputError
from opscope.formats.atb.layout import OP_ID, Row, safe_name
from opscope.ops.selector import kernel_type_name


class Place(NamedTuple):
    id: str  # 2_0
    name: str  # Block/Linear
    folder: str  # 2_Block/0_Linear

    @property
    def type(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def layer(self) -> str:
        return self.folder.partition("/")[0]

    def child(self, number: str, name: str) -> "Place":
        if not self.id:
            return Place(number, name, f"{number}_{name}")
        return Place(f"{self.id}_{number}", f"{self.name}/{name}", f"{self.folder}/{number}_{name}")

    def alternatives(self) -> "Iterator[Place]":
        """Yield this place, and then others to try while it is taken."""
        yield self
        for count in itertools.count(2):
            yield Place(self.id, f"{self.name}.{count}", f"{self.folder}.{count}")


_TOP = Place("", "", "")


class Places:
    def __init__(self) -> None:
        self._model: list[Row] = []
        self._nodes: dict[str, Row] = {}
        self._places: dict[tuple[str, str], Place] = {}
        # Ids shift when a model gains a module, and two modules must never share a folder.
        self._owners: dict[str, str] = {}

    def set_model(self, model: list[Row]) -> None:
        if model != self._model:
            self._model = list(model)
            self._nodes = {node["path"]: node for node in model}
            self._places.clear()

    def root_of(self, path: str) -> str:
        *_, root = self._lineage(path)
        return root if root in self._nodes else ""

    def model_name(self, root: str) -> str:
        return safe_name(root) if root else self._type_of(root)

    def of(self, op: Row) -> Place:
        if not OP_ID.fullmatch(op["id"]):
            raise InputError(f'the op "{op["path"]}" has the id "{op["id"]}"; record the run again')
        if op["kernel"] is None:
            return self._module(op["path"], op["id"])
        owner, _, number = op["id"].rpartition("_")
        holder = self._module(op["path"], owner) if owner else _TOP
        return holder.child(number, safe_name(kernel_type_name(op["kernel"])))

    def _module(self, path: str, id: str) -> Place:
        if (path, id) not in self._places:
            owner, _, number = id.rpartition("_")
            if owner:
                # Lists such as ModuleList have no id, and so no folder.
                above = itertools.islice(self._lineage(path), 1, None)
                parent = next((p for p in above if self._nodes.get(p, {}).get("id")), "")
                place = self._module(parent, owner).child(number, self._type_of(path))
            else:
                place = _TOP.child(number, self._layer_name(path))
            free = (
                p for p in place.alternatives() if self._owners.setdefault(p.folder, path) == path
            )
            self._places[path, id] = next(free)
        return self._places[path, id]

    def _layer_name(self, path: str) -> str:
        # Each of a program's models numbers its layers from 0.
        root = self.root_of(path)
        if not root:
            return self._type_of(path)
        return safe_name(root) if root == path else f"{safe_name(root)}.{self._type_of(path)}"

    def _type_of(self, path: str) -> str:
        return safe_name(self._nodes[path]["type"] if path in self._nodes else "")

    def _lineage(self, path: str) -> Iterator[str]:
        yield path
        # A parent's path is shorter, which also ends the walk in a damaged tree.
        while (parent := self._nodes.get(path, {}).get("parent")) is not None:
            if len(parent) >= len(path):
                return
            yield (path := parent)
