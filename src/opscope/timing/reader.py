"""Streams the chosen rows of a profile, a chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.store.run import RunFolder
from opscope.timing.choice import Choice, Wanted
from opscope.timing.columns import Integers, chunks, distinct, mapped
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
        self._place_numbers: dict[tuple[str, str | None], int] = {}
        self._pass_numbers: dict[tuple[int, str, int, str], int] = {}

    def read(self, table: str, rank: int, columns: Sequence[str]) -> Iterator[Chunk]:
        """Yield the wanted ops' rows and, from `spans` if `state` is read, those of all rounds."""
        for rows in chunks(self.store.batches(table, rank, (*_IDENTITY, *columns))):
            chunk = self._numbered(rank, rows)
            if self.wanted.is_partial:
                taken = chunk.has("state", "round") if "state" in columns else None
                taken = np.zeros(len(rows), bool) if taken is None else taken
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
        places, codes = distinct(rows["path"], rows["kernel"])
        places = [(path or "", kernel) for path, kernel in places]
        roots = [self.rounds.root_of(path) for path, _ in places]
        root_names = sorted(set(roots))

        def pass_number(root: int, round: int, phase: str) -> int:
            key = rank, root_names[root], round, phase
            if key not in self._pass_numbers:
                self._pass_numbers[key] = len(self.passes)
                self.passes.append(self.rounds.pass_of(*key))
            return self._pass_numbers[key]

        root = np.array([root_names.index(name) for name in roots])[codes]
        return Chunk(
            rows,
            np.array([self._place_number(*place) for place in places])[codes],
            mapped(pass_number, root, rows["round"], rows["phase"]),
        )

    def _place_number(self, path: str, kernel: str | None) -> int:
        if (path, kernel) not in self._place_numbers:
            self._place_numbers[path, kernel] = len(self.places)
            self.places.append((path, kernel))
        return self._place_numbers[path, kernel]
