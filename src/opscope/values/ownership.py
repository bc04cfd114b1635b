"""Which op each parameter is recorded with.

A module lists its own, and those of any submodule that has no rows of its own: one that is not
selected, or that never runs, like `MultiheadAttention.out_proj` or the insides of compiled code.
"""

from collections.abc import Callable, Iterator

from torch import Tensor

from opscope.ops.tree import parameters_in
from opscope.ops.unit import Unit


def parameters_of(unit: Unit, is_selected: Callable[[Unit], bool]) -> list[tuple[str, Tensor]]:
    found = parameters_in(unit)
    for holder in _without_rows(unit, is_selected) if unit.children else ():
        found += parameters_in(holder, holder.path.removeprefix(unit.path).removeprefix(".") + ".")
    return found


def all_parameters(root: Unit) -> Iterator[Tensor]:
    return (parameter for unit in root.walk() for _, parameter in parameters_in(unit))


def _without_rows(unit: Unit, is_selected: Callable[[Unit], bool]) -> Iterator[Unit]:
    for child in unit.children:
        if not (child.executions and is_selected(child)):
            yield child
            yield from _without_rows(child, is_selected)
