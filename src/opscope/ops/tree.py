"""A root module and the unit of every module in it."""

import weakref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from opscope.ops.arguments import positional_names
from opscope.ops.layers import assign_layers
from opscope.ops.quantised import hidden_format, inner_formats
from opscope.ops.round import Rounds
from opscope.ops.unit import Unit
from opscope.torch_private.modules import (
    children_of,
    has_forward,
    is_compiled,
    own_parameters,
    wrapped_module,
)


def wrapper_chain(module: nn.Module) -> list[nn.Module]:
    """Return the module and each one that it wraps in turn; the last is the real one."""
    chain = [module]
    while (inner := wrapped_module(chain[-1])) is not None:
        chain.append(inner)
    return chain


def parameters_in(unit: Unit, prefix: str = "") -> list[tuple[str, Tensor]]:
    """List a module's own parameters, not its submodules'."""
    module = unit.module()
    own = own_parameters(module) if module is not None else None
    if not own:
        return []
    return [(prefix + name, p) for name, p in own.items() if p is not None and not is_lazy(p)]


class Tree:
    def __init__(self, root: nn.Module, prefix: str) -> None:
        self.prefix = prefix
        self.rounds = Rounds()
        # Both by id(module), for modules that are alive. A wrapper shares its module's unit.
        self.units: dict[int, Unit] = {}
        self.wrappers: dict[int, Unit] = {}
        # Changes whenever the units do.
        self.version = 0
        self._by_path: dict[str, Unit] = {}
        self._references: list[weakref.ref[nn.Module]] = []
        self._strangers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.index(root)

    def index(self, root: nn.Module) -> None:
        """Walk the model. A path that was there before keeps its unit, and so its counts."""
        references: list[weakref.ref[nn.Module]] = []
        holders: list[tuple[weakref.ref[nn.Module], object]] = []
        units: dict[int, Unit] = {}
        wrappers: dict[int, Unit] = {}

        def visit(outer: nn.Module, path: str, parent: Unit | None) -> Unit | None:
            *wrapping, module = chain = wrapper_chain(outer)
            if id(module) in units:  # As in named_modules(), the first name wins.
                return None
            unit = self._by_path.setdefault(path, Unit(path, "", parent, weakref.ref(module)))
            unit.module, unit.type_name = weakref.ref(module), type_name_of(module)
            unit.callable, unit.compiled = has_forward(module), any(map(is_compiled, chain))
            unit.argument_names = positional_names(module)
            unit.hidden_format = hidden_format(module)
            units[id(module)] = unit
            wrappers.update((id(wrapper), unit) for wrapper in wrapping)
            references.extend(map(self._forget_on_death, chain))
            holders.append((weakref.ref(module), _members(module)))
            children = (
                visit(child, f"{path}.{name}" if path else name, unit)
                for name, child in children_of(module).items()
                if child is not None
            )
            unit.children = [child for child in children if child is not None]
            for name, hidden in inner_formats(module).items():
                if inner := self._by_path.get(f"{path}.{name}".strip(".")):
                    inner.hidden_format = inner.hidden_format or hidden
            return unit

        visit(root, self.prefix, None)
        self.root = self._by_path[self.prefix]
        assign_layers(self.root)
        self.units, self.wrappers, self._references = units, wrappers, references
        self._holders = holders
        self.version += 1

    def find(self, module: nn.Module) -> Unit | None:
        """Return the unit of a known module, or of any wrapper around one."""
        unit = self.units.get(id(module)) or self.wrappers.get(id(module))
        if unit is not None:
            return unit
        *wrapping, inner = chain = wrapper_chain(module)
        unit = self.units.get(id(inner))
        if unit is not None:
            unit.compiled |= any(map(is_compiled, chain))
            self.wrappers.update((id(wrapper), unit) for wrapper in wrapping)
            self._references.extend(map(self._forget_on_death, wrapping))
        return unit

    def adopt(self, module: nn.Module) -> Unit | None:
        """Like `find`, but also for a module that was put into the model after it was walked."""
        unit = self.find(module)
        if unit is None and id(module) not in self._strangers:
            self.refresh(leaves_too=True)
            unit = self.find(module)
            if unit is None:
                self._strangers[id(module)] = module
        return unit

    def refresh(self, leaves_too: bool) -> None:
        """Walk the model again if a submodule has been added, removed, replaced or moved."""
        root = self.root.module()
        holders = (pair for pair in self._holders if leaves_too or pair[1])
        if root is not None and any(_members(module()) != known for module, known in holders):
            self.index(root)

    def _forget_on_death(self, module: nn.Module) -> weakref.ref[nn.Module]:
        key = id(module)  # Another object may get it next.

        def forget(_: object) -> None:
            self.units.pop(key, None)
            self.wrappers.pop(key, None)

        return weakref.ref(module, forget)


def _members(module: nn.Module | None) -> object:
    children = children_of(module) if module is not None else {}
    return *children.keys(), *map(id, children.values())


def type_name_of(module: nn.Module) -> str:
    cls = type(module)
    # FSDP2 and parametrisation swap in a subclass that they make up.
    while cls.__module__.startswith(("torch.distributed.fsdp", "torch.nn.utils.parametrize")):
        base = cls.__bases__[-1]
        if base is nn.Module or not cls.__name__.endswith(base.__name__):
            break
        cls = base
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", cls.__name__))
    return cls.__name__
