"""The collectives that `--only` and `--ignore` leave to a diff."""

from collections.abc import Sequence

from opscope.errors import InputError, closest
from opscope.formats.foreign import model_tree
from opscope.ops.identity import path_name
from opscope.ops.selector import Selector
from opscope.ops.unit import units_from
from opscope.store.events import Event, layer_of


class Chooser:
    """A selector takes a module's collectives, and those of all that is inside it."""

    def __init__(self, only: Sequence[Selector], ignore: Sequence[Selector]) -> None:
        self._only, self._ignore = only, ignore
        self._idle = dict.fromkeys([*only, *ignore])
        self._paths: set[str] = set()

    def take(self, events: list[Event], rank: int) -> list[Event]:
        if not self._only and not self._ignore:
            return events
        units = units_from(model_tree(dict.fromkeys((event.path for event in events), "")))
        for path, unit in units.items():
            # The tree has just the modules that send, which is too little to find blocks in.
            unit.layer_number = int(name.rpartition(".")[2]) if (name := layer_of(path)) else None
        self._paths |= units.keys()

        def matches(selectors: Sequence[Selector], path: str, phase: str) -> bool:
            found = [
                selector
                for selector in selectors
                if selector.matches_moment(phase, 0, 0, rank)
                and any(selector.matches_place(unit, None) for unit in units[path].lineage())
            ]
            for selector in found:
                self._idle.pop(selector, None)
            return bool(found)

        taken = {
            place
            for place in {(event.path, event.phase) for event in events}
            if (matches(self._only, *place) or not self._only) > matches(self._ignore, *place)
        }
        return [event for event in events if (event.path, event.phase) in taken]

    def require_matches(self) -> None:
        for selector in self._idle:
            nearest = closest(selector.text, map(path_name, self._paths))
            raise InputError(f'"{selector.text}" matches no collective; closest is "{nearest}"')
