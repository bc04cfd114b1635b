"""Streams the chosen rows of a profile, a chunk at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.store.run import RunFolder
from opscope.timing.choice import Choice, Wanted
from opscope.timing.columns import Integers, chunks, mapped
from opscope.timing.passes import Pass, Rounds

_IDENTITY = ("path", "kernel", "phase", "round", "call", "op")


class Chunk(NamedTuple):
    rows: pa.RecordBatch
    # For each row, positions in the reader's `places` and `passes`.
    place: Integers
    pass_: Integers

    def where(self, mask: NDArray[np.bool_]) -> "Chunk":
        if mask.all():
            return self
        return Chunk(self.rows.filter(mask), self.place[mask], self.pass_[mask])

    def has(self, column: str, text: str) -> NDArray[np.bool_]:
        equal = pc.equal(self.rows[column], text).fill_null(False)
        return np.asarray(equal.to_numpy(zero_copy_only=False))


class Reader:
    def __init__(self, store: RunFolder, wanted: Wanted) -> None:
        if not store.is_profile:
            raise InputError(f"{store.folder}: not a profile; record one with `opscope profile`")
        self.store, self.wanted = store, wanted
        self.rounds = Rounds(store, wanted.warm_up)
        self.choice = Choice(store, wanted)
        self.places: list[tuple[str, str | None]] = []
        self.passes: list[Pass] = []
        self._place_number = functools.cache(self._add_place)
        self._roots: dict[str, int] = {}
        self._root_of_place: list[int] = []
        self._pass_numbers: dict[tuple[int, str, int, str], int] = {}

    def read(
        self, table: str, rank: int, columns: Sequence[str], having: str | None = None
    ) -> Iterator[Chunk]:
        """Yield the wanted ops' rows and, from `spans`, those of all rounds.

        Rows in which the column `having` is null are left out.
        """
        batches = self.store.batches(table, rank, (*_IDENTITY, *columns))
        for rows in chunks(b.filter(b[having].is_valid()) if having else b for b in batches):
            chunk = self._numbered(rank, rows)
            if self.wanted.is_partial:
                taken = np.zeros(len(rows), bool)
                taken |= table == "spans" and chunk.has("state", "round")
                if not taken.all():
                    taken[~taken] = self.choice.mask(rank, rows.filter(~taken))
                chunk = chunk.where(taken)
            if len(chunk.rows):
                yield chunk

    def require_matches(self) -> None:
        """Call this once all the rows have been read."""
        for problem in self.choice.unmatched().values():
            raise InputError(problem)

    def _numbered(self, rank: int, rows: pa.RecordBatch) -> Chunk:
        place = mapped(self._place_number, rows["path"], rows["kernel"])
        root = np.array(self._root_of_place)[place]
        roots = list(self._roots)

        def pass_number(root: int, round: int, phase: str) -> int:
            key = rank, roots[root], round, phase
            if key not in self._pass_numbers:
                self._pass_numbers[key] = len(self.passes)
                self.passes.append(self.rounds.pass_of(*key))
            return self._pass_numbers[key]

        return Chunk(rows, place, mapped(pass_number, root, rows["round"], rows["phase"]))

    def _add_place(self, path: str | None, kernel: str | None) -> int:
        root = self.rounds.root_of(path or "")
        self._root_of_place.append(self._roots.setdefault(root, len(self._roots)))
        self.places.append((path or "", kernel))
        return len(self.places) - 1
