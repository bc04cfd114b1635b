"""Applies selectors to a stored profile. A module's name takes every kernel inside it."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.errors import InputError, closest
from opscope.ops.identity import path_name, place_name
from opscope.ops.selector import Selector
from opscope.ops.unit import Unit, units_from
from opscope.store.run import RunFolder
from opscope.timing.columns import Integers, distinct, integers, mapped

# The layers of the kernels that PyTorch ran in no module. They have the root's path.
BEYOND_THE_MODEL = ("(outside)", "(optimizer)")


def layer_name(layer: str | None) -> str:
    return layer if layer in BEYOND_THE_MODEL else path_name(layer or "")


@dataclass(frozen=True)
class Wanted:
    """Which ops and rounds of a profile to read."""

    only: Sequence[Selector] = ()
    ignore: Sequence[Selector] = ()
    warm_up: int | None = None  # None for the rounds that the recorder marked

    def __post_init__(self) -> None:
        for selector in (*self.only, *self.ignore):
            if selector.device is not None:
                raise InputError(
                    f'"{selector.text}" names a device; in a stored profile, use @rank=N'
                )

    @property
    def is_partial(self) -> bool:
        return bool(self.only or self.ignore)


class Choice:
    def __init__(self, store: RunFolder, wanted: Wanted) -> None:
        self._store, self._wanted = store, wanted
        self._units: dict[int, dict[str, Unit]] = {}
        self._places: set[tuple[str, str | None]] = set()
        self._placed: set[Selector] = set()
        self._matched: set[Selector] = set()
        self._takes_place = functools.cache(self._matches_place)
        self._ops_in = functools.cache(self._find_ops_in)

    def mask(self, rank: int, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        places, codes = distinct(rows["path"], rows["kernel"])
        self._places.update(places)

        def matches(selector: Selector) -> NDArray[np.bool_]:
            def at_moment(phase: str, round: int, call: int) -> bool:
                return selector.matches_moment(phase, round, call, rank)

            placed = np.array([self._takes_place(selector, rank, *place) for place in places])
            placed = placed[codes]
            if selector.path in BEYOND_THE_MODEL:
                placed = np.isin(integers(rows["op"]), self._ops_in(selector.path, rank))
                placed &= mapped(lambda kernel: selector.kernel in (None, kernel), rows["kernel"])
            calls = rows["call"] if selector.calls else np.zeros(len(rows), np.int64)
            found = placed & mapped(at_moment, rows["phase"], rows["round"], calls)
            self._placed.update([selector] if placed.any() else [])
            self._matched.update([selector] if found.any() else [])
            return np.asarray(found, np.bool_)

        taken = np.full(len(rows), not self._wanted.only)
        for selector in self._wanted.only:
            taken |= matches(selector)
        for selector in self._wanted.ignore:
            taken &= ~matches(selector)
        return taken

    def unmatched(self) -> dict[Selector, str]:
        """Explain each selector that has matched no row so far."""
        options = {"--only": self._wanted.only, "--ignore": self._wanted.ignore}
        return {
            s: f'{option}: "{s.text}" matches no op of this run; {self._hint(s)}'
            for option, selectors in options.items()
            for s in selectors
            if s not in self._matched
        }

    def _hint(self, selector: Selector) -> str:
        place = re.split("[#@]", selector.text)[0]
        if selector in self._placed:
            return "nothing ran with that call, phase, round or rank"
        names = {place_name(*found) for found in self._places}
        names |= {path_name(path) for units in self._units.values() for path in units}
        nearest = closest(place, sorted(names))
        if nearest == place and selector.calls:
            return "a profile counts the calls of kernels, so put # after a kernel's name"
        if nearest == place:
            return "no kernel ran in that module"
        return f'closest is "{nearest}"' if nearest else "it holds none"

    def _matches_place(self, selector: Selector, rank: int, path: str, kernel: str | None) -> bool:
        unit = self._unit(rank, path)
        if selector.id is None and selector.matches_place(unit, kernel):
            return True
        # The rows do not say in which call of a module a kernel ran.
        return not selector.calls and any(selector.matches_place(u, None) for u in unit.lineage())

    def _find_ops_in(self, layer: str, rank: int) -> Integers:
        batches = self._store.batches("spans", rank, ("op", "layer"))
        found = (integers(b.filter(pc.equal(b["layer"], layer))["op"]) for b in batches)
        return np.concatenate([np.zeros(0, np.int64), *found])

    def _unit(self, rank: int, path: str) -> Unit:
        if rank not in self._units:
            self._units[rank] = units_from(self._store.rank_record(rank)["model"])
        units = self._units[rank]
        if path not in units:  # A killed run may lack its tree.
            parent = self._unit(rank, path.rpartition(".")[0]) if path else None
            number = next((int(part) for part in path.split(".") if part.isdecimal()), None)
            units[path] = Unit(path, "", parent, layer_number=number)
        return units[path]
