"""Decides which model a module belongs to when it is called from outside any other."""

import gc
import itertools
import threading
from typing import Any

from torch import nn
from torch.utils.data import get_worker_info

from opscope.ops.source import caller_frames, is_library
from opscope.ops.tree import Tree, type_name_of, wrapper_chain
from opscope.ops.unit import Unit
from opscope.torch_private.modules import children_of, has_forward


class Roots:
    """The one model that the user handed over."""

    def __init__(self, *models: nn.Module) -> None:
        self.trees = [Tree(model, "") for model in models]

    def locate(self, module: nn.Module) -> tuple[Tree, Unit] | None:
        for tree in self.trees:
            if (unit := tree.adopt(module)) is not None:
                return tree, unit
        return None

    def units(self) -> list[Unit]:
        return [unit for tree in self.trees for unit in tree.root.walk()]

    def describe(self) -> list[dict[str, Any]]:
        """Return the model tree, as a run stores it."""
        return [unit.describe() for unit in self.units()]

    def unmatched(self) -> dict[str, str]:
        return {}


class DiscoveredRoots(Roots):
    """Every model that a program calls. The first with parameters, or `chosen`, has bare paths."""

    def __init__(self, chosen: str | None) -> None:
        super().__init__()
        self.chosen = chosen
        self._lock = threading.Lock()

    @property
    def has_main(self) -> bool:
        return any(not tree.prefix for tree in self.trees)

    def locate(self, module: nn.Module) -> tuple[Tree, Unit] | None:
        # Weight norm and its kin run as modules whenever a weight is read, even while loading.
        if type(module).__module__.startswith("torch.nn.utils.parametriz"):
            return None
        # A data loader's transforms are modules too, in new processes at every epoch.
        if get_worker_info() is not None and not _has_parameters(module):
            return None
        with self._lock:
            for tree in self.trees:
                if (unit := tree.find(module)) is not None:
                    return tree, unit
            found = super().locate(module)
            if found is None:
                self._add(module)
            return found or super().locate(module)

    def unmatched(self) -> dict[str, str]:
        if self.chosen is None or self.has_main or not self.trees:
            return {}
        names = ", ".join(tree.prefix for tree in self.trees)
        problem = f'--root: "{self.chosen}" is no model that ran; use a variable or one of {names}'
        return {"--root": problem}

    def _add(self, module: nn.Module) -> None:
        # Searching for owners takes a moment, and a new loss may be made at every step.
        candidates = [module, *_owners(module)] if _has_parameters(module) else [module]
        named = [] if self.has_main else [c for c in candidates if self._is_chosen(c)]
        root = named[0] if named else candidates[-1]
        type_name = type_name_of(wrapper_chain(root)[-1])

        for tree in self.trees:
            if tree.root.module() is None and tree.root.type_name == type_name:
                tree.index(root)
                return
        is_main = not self.has_main and _has_parameters(root) and self.chosen is None
        self.trees.append(Tree(root, "" if named or is_main else self._free_prefix(type_name)))

    def _is_chosen(self, module: nn.Module) -> bool:
        if self.chosen is None:
            return False
        inner = wrapper_chain(module)[-1]
        if self.chosen in (type_name_of(inner), self._free_prefix(type_name_of(inner))):
            return True
        frames = (frame for frame in caller_frames() if not is_library(frame))
        values = (
            frame.f_locals.get(self.chosen, frame.f_globals.get(self.chosen)) for frame in frames
        )
        return any(isinstance(v, nn.Module) and wrapper_chain(v)[-1] is inner for v in values)

    def _free_prefix(self, type_name: str) -> str:
        taken = {unit.path for unit in self.units()}
        names = itertools.chain([type_name], (f"{type_name}_{n}" for n in itertools.count(2)))
        return next(name for name in names if name not in taken)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _owners(module: nn.Module) -> list[nn.Module]:
    """Return the callable modules that hold this one, nearest first."""
    # A module does not know its parent, and may have been built by copying or unpickling.
    holders: dict[int, nn.Module] = {}
    for candidate in gc.get_objects():
        if issubclass(type(candidate), nn.Module) and "_modules" in vars(candidate):
            for child in children_of(candidate).values():
                holders.setdefault(id(child), candidate)
    owners = []
    while (holder := holders.pop(id(module), None)) is not None:
        module = holder
        owners.append(holder)
    return [owner for owner in owners if has_forward(owner)]
