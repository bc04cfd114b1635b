"""The ops that the user allows to make a NaN or an Inf, since the program then discards it."""

import functools
from collections.abc import Sequence

from opscope.ops.identity import OpId
from opscope.ops.roots import Roots
from opscope.ops.selector import Selector
from opscope.ops.unit import Unit
from opscope.store.launch import current_launch


class Ignored:
    """A module's name stands for its own kernels."""

    def __init__(self, selectors: Sequence[Selector], roots: Roots) -> None:
        self._selectors, self._roots = selectors, roots
        self._idle = dict.fromkeys(selectors)
        self._at = functools.cache(self._selectors_at)

    def covers(self, op: OpId) -> bool:
        moment = op.phase, op.round, op.call, current_launch().rank
        found = [s for s in self._at(op.path, op.kernel) if s.matches_moment(*moment)]
        for selector in found:
            self._idle.pop(selector, None)
        return bool(found)

    def unmatched(self) -> list[str]:
        return [
            f'ignore: "{selector.text}" matched no op; check the name' for selector in self._idle
        ]

    def _selectors_at(self, path: str, kernel: str | None) -> list[Selector]:
        units = (unit for unit in self._roots.units() if unit.path == path)
        unit = next(units, None) or Unit(path, "", None)
        return [
            s
            for s in self._selectors
            if s.matches_place(unit, kernel) or s.matches_place(unit, None)
        ]
