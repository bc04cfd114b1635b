"""Which op each parameter is recorded with.

A module lists its own, and those of any submodule that has no rows of its own: one that is not
selected, or that never runs, like `MultiheadAttention.out_proj` or the insides of compiled code.
"""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.nn.parameter import is_lazy

from opscope.ops.unit import Unit
from opscope.torch_private import own_parameters


def parameters_of(unit: Unit, is_selected: Callable[[Unit], bool]) -> list[tuple[str, Tensor]]:
    found = _own(unit, "")
    for holder in _without_rows(unit, is_selected) if unit.children else ():
        found += _own(holder, holder.path.removeprefix(unit.path).removeprefix(".") + ".")
    return found


def all_parameters(root: Unit) -> Iterator[Tensor]:
    return (parameter for unit in root.walk() for _, parameter in _own(unit, ""))


def _own(unit: Unit, prefix: str) -> list[tuple[str, Tensor]]:
    module = unit.module()
    parameters = own_parameters(module) if module is not None else None
    if not parameters:
        return []
    return [
        (prefix + name, p) for name, p in parameters.items() if p is not None and not is_lazy(p)
    ]


def _without_rows(unit: Unit, is_selected: Callable[[Unit], bool]) -> Iterator[Unit]:
    for child in unit.children:
        if not (child.executions and is_selected(child)):
            yield child
            yield from _without_rows(child, is_selected)
