"""Works out which call ran inside which, and in what order they started."""

from collections.abc import Iterable, Mapping

from opscope.formats.foreign import lineage
from opscope.formats.msprobe.names import Name, bare_paths, parse_name
from opscope.inputs.limits import MAX_NESTING


class Calls:
    """Only forward calls have a place of their own; a backward call takes its forward's.

    msProbe's own parents for backward calls go astray after a module whose hook never fires.
    """

    def __init__(self, recorded: Iterable[Name], construct: Mapping[str, str | None]) -> None:
        """`recorded` is in the order of dump.json, which lists a module once it has returned."""
        recorded = list(recorded)
        self._parents: dict[Name, Name | None] = {}
        for text, parent_text in construct.items():
            name, parent = parse_name(text), parse_name(parent_text or "")
            if name and name.part == "forward":
                self._parents[name] = parent.forward if parent else None
        known = [*recorded, *self._parents, *filter(None, self._parents.values())]
        self._paths = bare_paths(known, are_all=bool(self._parents))
        self.types = {
            self._paths[name.module]: name.type.removeprefix("FSDP")
            for name in known
            if name.module is not None and not name.is_wrapper
        }
        self.lacks_parents = any(
            name.module is None and name.forward not in self._parents for name in recorded
        )
        self._infer_parents(recorded)

    def path(self, name: Name) -> str:
        """Return a module's path, or that of the module around an API."""
        modules = (each.module for each in (name, *self._around(name)))
        return next((self._paths[module] for module in modules if module is not None), "")

    def in_order_of_start(self, positions: Mapping[Name, int]) -> list[tuple[Name, Name | None]]:
        """Pair each of these calls with the nearest of them around it."""
        chains = {}
        first = dict(positions)
        for name, position in positions.items():
            around = (each.in_part(name.part) for each in self._around(name))
            chains[name] = [name, *(each for each in around if each in positions)]
            for each in chains[name]:
                first[each] = min(first[each], position)
        names = sorted(chains, key=lambda name: [first[each] for each in reversed(chains[name])])
        return [(name, next(iter(chains[name][1:]), None)) for name in names]

    def _around(self, name: Name) -> list[Name]:
        found = [name.forward]
        while (parent := self._parents.get(found[-1])) and parent not in found:
            found.append(parent)
            if len(found) > MAX_NESTING:
                break
        return found[1:]

    def _infer_parents(self, recorded: list[Name]) -> None:
        """Where construct.json is silent, a module is in the next of its ancestors to return."""
        returns_next: dict[str, tuple[int, Name]] = {}
        for position, name in reversed(list(enumerate(recorded))):
            if name.module is None or name.part != "forward":
                continue
            path = self._paths[name.module]
            if name not in self._parents:
                around = [returns_next[p] for p in lineage(path)[:-1] if p in returns_next]
                self._parents[name] = min(around)[1] if around else None
            returns_next[path] = position, name
