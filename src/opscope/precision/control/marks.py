"""Marks the modules whose GEMMs are emulated, so that a diff of their dump allows for it."""

from opscope.ops.quantised import emulated
from opscope.precision.cast import Cast
from opscope.precision.control.planner import Planner
from opscope.precision.rules.schedule import ALWAYS

# As values/diff/precision.py names them, the finest first.
_FORMATS = {
    "bf16": "bfloat16",
    "int8": "int8",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m1": "float4_e2m1fn",
}


class Marks:
    def __init__(self) -> None:
        self._marked: list[int] = []

    def follow(self, planner: Planner) -> None:
        """Give each module the coarsest format that any of its operands has at any step."""
        elements: dict[int, set[str]] = {}
        for layer, rules in planner.rules_by_layer().items():
            found = elements.setdefault(id(layer.unit.module()), set())
            for schedule in {ALWAYS, *(rule.schedule for rule in rules)}:
                plan = planner.plan(layer, [r for r in rules if r.schedule in (ALWAYS, schedule)])
                changes = (c.how for gemm in plan.gemms.values() for c in gemm.changes.values())
                found.update(how.element for how in changes if isinstance(how, Cast))
        self.clear()
        self._marked = [module for module, found in elements.items() if found]
        for module in self._marked:
            emulated[module] = _FORMATS[max(elements[module], key=list(_FORMATS).index)]

    def clear(self) -> None:
        while self._marked:
            emulated.pop(self._marked.pop(), None)
