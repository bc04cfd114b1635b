"""What each of the candidate's modules is called in the reference."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from opscope.errors import InputError, closest
from opscope.ops.unit import Unit


@dataclass(frozen=True)
class _Rule:
    pattern: re.Pattern[str]
    template: str

    def rewrite(self, found: re.Match[str]) -> str:
        parts = iter(found.groups())
        return re.sub(r"\*", lambda _: next(parts), self.template)


class Paths:
    """Applies the user's name map, and then sees through wrappers that only one side has."""

    def __init__(
        self,
        names: Mapping[str, str],
        reference: Mapping[str, Unit],
        candidate: Mapping[str, Unit],
    ) -> None:
        rules = [_rule(ours, theirs, reference, candidate) for ours, theirs in names.items()]
        self._rules = sorted(rules, key=lambda rule: -len(rule.pattern.pattern))
        self._known: dict[str, str] = {}
        self._moved: dict[str, str] = {}
        renamed = {self._rename(path): unit.type_name for path, unit in candidate.items()}
        types = {path: unit.type_name for path, unit in reference.items()}
        self._pair_up(_Tree(types), "", _Tree(renamed), "")

    def in_reference(self, path: str) -> str:
        if path not in self._known:
            renamed = self._rename(path)
            self._known[path] = self._moved.get(renamed, renamed)
        return self._known[path]

    def parameter(self, path: str, name: str) -> str:
        """Return a parameter's full name in the reference."""
        holder, _, leaf = f"{path}.{name}".lstrip(".").rpartition(".")
        whole = self._rename(f"{holder}.{leaf}".lstrip("."))
        holder, _, leaf = whole.rpartition(".")
        return f"{self._moved.get(holder, holder).removesuffix(_INSIDE)}.{leaf}".lstrip(".")

    def _rename(self, path: str) -> str:
        done, rest = "", path
        while True:
            hits = [(found, rule) for rule in self._rules if (found := rule.pattern.search(rest))]
            if done:  # A prefix for all goes on once.
                hits = [hit for hit in hits if hit[0].end()]
            if not hits:
                return ".".join(filter(None, (done + rest).split("."))) if self._rules else path
            found, rule = min(hits, key=lambda hit: hit[0].start())
            done += rest[: found.start()] + rule.rewrite(found) + "."
            rest = rest[found.end() :]

    def _pair_up(self, ours: "_Tree", here: str, theirs: "_Tree", there: str) -> None:
        self._moved[there] = here
        while True:
            if inner := theirs.wrapped(there, like=ours, at=here):
                there = inner
                # The wrapper stands for the module, so that what it adds is compared too.
                self._moved[there] = here + _INSIDE
            elif inner := ours.wrapped(here, like=theirs, at=there):
                here = inner
            else:
                break
        for name, path in theirs.children[there].items():
            self._pair_up(ours, f"{here}.{name}" if here else name, theirs, path)


# Marks a module that is matched through its wrapper, and so has no counterpart of its own.
_INSIDE = "\0"


class _Tree:
    def __init__(self, types: Mapping[str, str]) -> None:
        self.types = types
        self.children: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path in types:
            while path:
                holder, _, name = path.rpartition(".")
                self.children[holder][name], path = path, holder

    def wrapped(self, path: str, like: "_Tree", at: str) -> str | None:
        """Return a module under `path` that is more like the other tree's `at` than it is."""
        wanted, wanted_type = like.children[at].keys(), like.types.get(at)
        if self.children[path].keys() & wanted and self.types.get(path) == wanted_type:
            return None

        def likeness(inner: str) -> tuple[int, bool]:
            is_same_type = bool(wanted_type) and self.types.get(inner) == wanted_type
            return len(self.children[inner].keys() & wanted), is_same_type

        near = list(self.children[path].values())
        inside = near + [deeper for inner in near for deeper in self.children[inner].values()]
        best = max(inside, key=likeness, default=None)
        if best is None or likeness(best) <= likeness(path):
            return None
        # Shared names alone are weak evidence, unless most are shared.
        count, is_same_type = likeness(best)
        return best if is_same_type or 2 * count > len(wanted) else None


def _rule(
    ours: object, theirs: object, reference: Collection[str], candidate: Collection[str]
) -> _Rule:
    if not isinstance(ours, str) or not isinstance(theirs, str):
        raise InputError(f"names: {ours!r}: {theirs!r} is not a pair of names; write both as text")
    if ours.count("*") != theirs.count("*"):
        raise InputError(f'names: "{ours}" and "{theirs}" need the same number of *')
    ours, theirs = ours.strip().strip("."), theirs.strip().strip(".")
    # Either order is understood, where the runs leave no doubt.
    for target, source in ((ours, theirs), (theirs, ours)):
        if _occurs(source, candidate) and _occurs(target, reference):
            return _Rule(_pattern(source), target)
    side, name, paths = ("candidate", theirs, candidate)
    if not _occurs(ours, reference):
        side, name, paths = ("reference", ours, reference)
    raise InputError(
        f'names: "{name}" is in no path of the {side}; closest is "{closest(name, paths)}"'
    )


def _occurs(name: str, paths: Collection[str]) -> bool:
    pattern = _pattern(name)
    return any(pattern.search(path) for path in paths)


def _pattern(name: str) -> re.Pattern[str]:
    """Match whole parts of a path, `*` standing for one part or a piece of one."""
    body = "([^.]+)".join(map(re.escape, name.split("*")))
    return re.compile(rf"(?<![^.]){body}(?![^.])" if name else "^")
