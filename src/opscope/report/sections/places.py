"""Ops as the rows of a tree."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from opscope.formats.foreign import lineage
from opscope.ops.identity import place_name


class Place(NamedTuple):
    """An op, whatever its call, round and rank."""

    path: str
    kernel: str | None = None
    phase: str = "forward"

    @property
    def name(self) -> str:
        phase = "" if self.phase == "forward" else f"@{self.phase}"
        return place_name(self.path, self.kernel) + phase


class Branch(NamedTuple):
    place: Place
    depth: int
    # Its name, less that of the row above.
    label: str


def branches(places: Iterable[Place], containers: Collection[str]) -> Iterator[Branch]:
    """Nest the places, keeping their order. Layers stand beside their containers, to be in view."""
    below: dict[Place, list[Place]] = {place: [] for place in places}
    top: list[Place] = []
    for place in below:
        paths = (p for p in reversed(lineage(place.path)) if p == place.path or p not in containers)
        holder = next((h for h in map(Place, paths) if h != place and h in below), None)
        (top if holder is None else below[holder]).append(place)

    def walk(place: Place, depth: int, prefix: str) -> Iterator[Branch]:
        label = place.name.removeprefix(prefix).lstrip("./") if depth else place.name
        yield Branch(place, depth, label)
        for inner in below[place]:
            yield from walk(inner, depth + 1, place.name)

    for place in top:
        yield from walk(place, 0, "")
