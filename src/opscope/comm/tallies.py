"""Two ranks' collectives side by side, and the first in which they differ."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opscope.store.events import TRANSFERS, Event, group_size, layer_of, taken_ns


class Tally(NamedTuple):
    calls: int
    bytes: int
    duration_ns: int | None
    group_sizes: tuple[int, ...]


@dataclass(frozen=True)
class Row:
    op: str
    group: str
    layer: str | None  # None for the whole step, "" for what is in no numbered block
    reference: Tally
    candidate: Tally

    @property
    def differs(self) -> bool:
        return self.reference[:2] != self.candidate[:2] or self.group_differs

    @property
    def group_differs(self) -> bool:
        sizes = self.reference.group_sizes, self.candidate.group_sizes
        return all(sizes) and sizes[0] != sizes[1]


class Difference(NamedTuple):
    """One of the two is None if the other has no counterpart."""

    reference: Event | None
    candidate: Event | None

    @property
    def event(self) -> Event:
        event = self.candidate or self.reference
        assert event is not None
        return event


class Cell(NamedTuple):
    row: Row
    reference: list[Event]
    candidate: list[Event]

    def first_difference(self) -> Difference | None:
        """Order is left aside, as overlap changes it from run to run."""
        sides = self.reference, self.candidate
        paths = [{event.path for event in side} for side in sides]
        is_placed = len(paths[0] & paths[1]) * 2 > min(map(len, paths))

        def mark(event: Event) -> Hashable:
            size = group_size(event) if self.row.group_differs else None
            return event.bytes or 0, size, (event.path, event.phase) if is_placed else None

        ours, theirs = _first_surplus(*sides, mark), _first_surplus(*sides[::-1], mark)
        if ours and theirs and is_placed and ours.path != theirs.path:
            # They are two differences, and not one collective that has changed.
            is_ours_first = self.reference.index(ours) <= self.candidate.index(theirs)
            ours, theirs = (ours, None) if is_ours_first else (None, theirs)
        return Difference(ours, theirs) if ours or theirs else None

    def sizes_differ(self) -> bool:
        ours, theirs = (Counter(e.bytes or 0 for e in s) for s in (self.reference, self.candidate))
        return ours != theirs

    def by_layer(self) -> "list[Cell]":
        """Divide it, if both sides say which block their collectives belong to."""
        sides = [side for side in (self.reference, self.candidate) if side]
        if not all(any(layer_of(event.path) for event in side) for side in sides):
            return []
        names: dict[str, str] = {}

        def layer(event: Event) -> str:
            # By number, since frameworks give the stack different names.
            name = layer_of(event.path) or ""
            return names.setdefault(name.rpartition(".")[2], name)

        return cells(self.reference, self.candidate, layer)


def cells(
    reference: Sequence[Event],
    candidate: Sequence[Event],
    layer: Callable[[Event], str | None] = lambda _: None,
) -> list[Cell]:
    found: dict[tuple[str, str, str | None], tuple[list[Event], list[Event]]] = {}
    for side, events in enumerate((reference, candidate)):
        for event in events:
            key = event.op, event.group or "", layer(event)
            found.setdefault(key, ([], []))[side].append(event)
    return [Cell(Row(*key, *map(_tally, sides)), *sides) for key, sides in found.items()]


def _tally(events: list[Event]) -> Tally:
    times = [time_ns for time_ns in map(taken_ns, events) if time_ns is not None]
    sizes = {group_size(event) for event in events if event.op not in TRANSFERS}
    return Tally(
        len(events),
        sum(event.bytes or 0 for event in events),
        sum(times) if times and len(times) == len(events) else None,
        tuple(sorted(filter(None, sizes))),
    )


def _first_surplus(
    events: Iterable[Event], others: Iterable[Event], mark: Callable[[Event], Hashable]
) -> Event | None:
    unmatched = Counter(map(mark, others))
    for event in events:
        unmatched[key := mark(event)] -= 1
        if unmatched[key] < 0:
            return event
    return None
