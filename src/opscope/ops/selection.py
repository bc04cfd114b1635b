"""Several selectors and a depth, applied to running ops."""

from collections.abc import Iterable, Sequence

from opscope.errors import closest
from opscope.ops.identity import path_name, place_name
from opscope.ops.op import Op
from opscope.ops.selector import Depth, Selector, device_matches
from opscope.ops.unit import Unit

# A selector, with the unit that it matched if that is not the op's own place.
_Candidate = tuple[Selector, Unit | None]
_ANY_KERNEL = ""


class Selection:
    """Takes an op that any selector matches and, `with_children`, all that runs inside it."""

    def __init__(self, selectors: Sequence[Selector], depth: Depth, with_children: bool) -> None:
        self._selectors = selectors or [Selector("*")]
        self._depth = depth
        self._with_children = with_children
        self._candidates: dict[tuple[Unit, str | None], list[_Candidate]] = {}
        self._idle = set(selectors)
        self._takes_all = not selectors and depth != "layer"

    def may_take_kernels(self, units: Iterable[Unit]) -> bool:
        """Watching kernels slows the whole model, so find out whether it could be needed."""
        ids = {selector.id for selector in self._selectors if selector.id is not None}
        return (
            self._depth == "kernel"
            or any(s.names_kernel or s.name_prefix is not None for s in self._selectors)
            or bool(ids and ids - {unit.id for unit in units})
        )

    def may_take(self, unit: Unit, kernel: str | None = None) -> bool:
        return bool(self._candidates_for(unit, kernel))

    def takes(self, op: Op) -> bool:
        if self._takes_all:
            return True
        taken = False
        for selector, holder in self._candidates_for(op.unit, op.kernel):
            if _matches_moment(selector, op, holder):
                self._idle.discard(selector)
                taken = True
        return taken

    def forget_places(self) -> None:
        """Call this when the model's tree has changed."""
        self._candidates = {}

    def count_idle(self) -> int:
        return len(self._idle)

    def misplaced(self, units: Sequence[Unit]) -> dict[Selector, str]:
        """Explain each selector that no op of these modules could ever match."""
        return {
            selector: self._explain(selector, units)
            for selector in self._selectors
            if selector in self._idle and not self._could_match(selector, units)
        }

    def idle(self, units: Sequence[Unit]) -> dict[Selector, str]:
        """Explain each selector that has matched no op so far."""
        return {s: self._explain(s, units) for s in self._selectors if s in self._idle}

    def _candidates_for(self, unit: Unit, kernel: str | None) -> list[_Candidate]:
        candidates = self._candidates.get((unit, kernel))
        if candidates is not None:
            return candidates
        deep_enough = self._depth == "kernel" or (
            kernel is None and (self._depth == "module" or unit.level == "layer")
        )
        candidates = []
        for selector in self._selectors:
            if (deep_enough or selector.ignores_depth) and selector.matches_place(unit, kernel):
                candidates.append((selector, None))
            if deep_enough and self._with_children:
                holders = list(unit.lineage())[1 if kernel is None else 0 :]
                candidates += [(selector, u) for u in holders if selector.matches_place(u, None)]
        self._candidates[unit, kernel] = candidates
        return candidates

    def _could_match(self, selector: Selector, units: Sequence[Unit]) -> bool:
        if selector.path is not None:
            return any(unit.path == selector.path for unit in units)
        # Which kernels will run is not known yet, so whatever might mean one has to pass.
        loose = selector.text.startswith(("re:", "has:", "*")) and self._depth == "kernel"
        if loose or selector.names_kernel or selector.name_prefix is not None:
            return True
        candidates = (self._candidates_for(unit, k) for unit in units for k in (None, _ANY_KERNEL))
        return any(found is selector for place in candidates for found, _ in place)

    def _explain(self, selector: Selector, units: Sequence[Unit]) -> str:
        problem = f'"{selector.text}" matches no op'
        kernels = [place for place in list(self._candidates) if place[1]]
        places: list[tuple[Unit, str | None]] = [*((unit, None) for unit in units), *kernels]
        if found := [p for p in places if selector.id is None and selector.matches_place(*p)]:
            name = place_name(found[0][0].path, found[0][1])
            if not any(self._candidates_for(*place) for place in found):
                return f'{problem} at depth "{self._depth}"; "{name}" needs a greater depth'
            if not found[0][0].callable:
                return f'{problem}, as "{name}" is a list and never runs; try "in:{name}"'
            return f'{problem}: "{name}" exists, but did not run in the rounds and phases asked for'
        if selector.id is not None:
            nearest = closest(selector.id, (unit.id for unit in units if unit.id))
            path = next((unit.path for unit in units if unit.id == nearest), "")
            return f'{problem}; the closest id is "{nearest}", which is "{path_name(path)}"'
        if selector.name_prefix is not None:
            nearest = closest(selector.name_prefix, (unit.type_name for unit in units))
            return f'{problem}; the closest name is "{nearest}"'
        names = [place_name(u.path, k) for u, k in places if k is None or selector.names_kernel]
        return f'{problem}; closest is "{closest(selector.text, names)}"' if names else problem


def _matches_moment(selector: Selector, op: Op, holder: Unit | None) -> bool:
    if holder is None:
        if selector.id is not None and selector.id != op.id:
            return False
        counted = op
    else:  # "#1" counts the calls of the module that was named.
        counted = next((o for o in op.lineage() if o.unit is holder and o.kernel is None), op)
    round = op.round
    return selector.matches_moment(op.phase, round.number, counted.call, round.rank) and (
        selector.device is None or device_matches(selector.device, round.device_of(op.unit))
    )
