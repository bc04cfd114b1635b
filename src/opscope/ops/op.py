"""An op while it runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opscope.ops.identity import Phase
from opscope.ops.unit import Unit

if TYPE_CHECKING:
    from opscope.ops.round import Round

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(eq=False, slots=True)
class Op:
    round: "Round"
    unit: Unit
    phase: Phase
    call: int
    # How often the module had run before; a kernel or a backward op has its module's count.
    execution: int
    parent: "Op | None"
    # These two are for kernels. `position` counts the kernels of one call of the module.
    kernel: str | None = None
    position: int = 0
    # These two are for modules.
    kernels_run: int = 0
    ran_submodule: bool = False

    @property
    def id(self) -> str | None:
        if self.kernel is None:
            return self.unit.id
        if self.unit.id is None:
            return str(self.round.tree.root.id_count + self.position)
        return f"{self.unit.id}_{self.unit.id_count + self.position}"

    def lineage(self) -> "Iterator[Op]":
        op: Op | None = self
        while op is not None:
            yield op
            op = op.parent
