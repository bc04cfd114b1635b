"""Adds up a profile in one pass. It keeps a line per op of the model, however many rounds ran."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.timing import regions
from opscope.timing.beyond import ZONES, Zones
from opscope.timing.columns import Integers, Sums, distinct, integers, mapped
from opscope.timing.passes import Part
from opscope.timing.reader import Chunk, Reader

# A kernel's later calls within one module and round share a line, so that a long loop stays small.
LAST_CALL = 256
# Each op's time is kept for up to this many evenly spaced rounds, for its spread.
SAMPLED_ROUNDS = 128

_SPAN_COLUMNS = (
    *("state", "layer", "backend", "start_ns", "end_ns", "overhead_ns"),
    *("flops", "moved_bytes", "memory_bytes"),
)


class Line(NamedTuple):
    part: int
    place: int
    call: int
    zone: int  # The root, the loss and the optimiser share their places.


class Ledger:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.parts: dict[Part, int] = {}
        self.lines: dict[Line, int] = {}
        self.layers: dict[int, str | None] = {}  # by line
        self.threads: dict[tuple[int, int, int], int] = {}  # by part, rank and thread
        self.by_line, self.by_pass, self.by_thread = Sums(), Sums(), Sums()
        self.unseen_ns: dict[tuple[int, str], float] = defaultdict(float)  # by part and back end
        # For each part, the column of `samples` of each rank and round; -1 if it has none.
        self.slots: dict[int, dict[tuple[int, int], int]] = defaultdict(dict)
        self.samples: NDArray[np.float32] = np.zeros((0, 0), np.float32)

        for rank in reader.store.ranks():
            self._zones = Zones()
            for chunk in reader.read("spans", rank, _SPAN_COLUMNS):
                self._add_spans(chunk)
            for chunk in reader.read("timings", rank, regions.COLUMNS, having="region"):
                self._add_regions(rank, chunk)
        self._make_room(0)

    def _add_spans(self, chunk: Chunk) -> None:
        rows = chunk.rows
        own_ns = integers(rows["overhead_ns"])
        time_ns = np.maximum(integers(rows["end_ns"]) - integers(rows["start_ns"]) - own_ns, 0)
        is_round = chunk.has("state", "round")
        self.by_pass.add(chunk.pass_[is_round], round=time_ns[is_round], own=own_ns[is_round])

        ran = chunk.has("state", "ran")
        self.by_pass.add(
            chunk.pass_, fused=chunk.has("state", "fused"), skipped=chunk.has("state", "skipped")
        )
        chunk, time_ns = chunk.where(ran), time_ns[ran]
        if not len(time_ns):
            return
        rows, part = chunk.rows, self._parts(chunk.pass_)
        zone = self._zones.learn(chunk)
        line = self._lines(part, chunk.place, integers(rows["call"]), zone)
        self._add_pauses(chunk, line, zone)
        unseen_ns = np.where(chunk.has("backend", "cpu"), 0, time_ns)
        ones = np.ones(len(line))
        self.by_pass.add(chunk.pass_, ops=time_ns, calls=ones, unseen=unseen_ns)
        self.by_line.add(line, time=time_ns, calls=ones, unseen=unseen_ns)
        self.by_line.add(line, flops=integers(rows["flops"]), bytes=integers(rows["moved_bytes"]))
        # One more than the bytes, so that 0 can stand for unknown.
        self.by_line.keep_highest(line, "memory", _memory(chunk) + 1)

        if len(self.layers) < len(self.lines):
            for number, layer in distinct(line, rows["layer"])[0]:
                self.layers.setdefault(number, layer)
        if unseen_ns.any():
            self.by_line.add(line, on_device=unseen_ns * mapped(is_device, rows["backend"]))
            backends, codes = distinct(part, rows["backend"])
            for (number, name), ns in zip(backends, np.bincount(codes, unseen_ns), strict=True):
                self.unseen_ns[number, name or "unseen"] += ns
        self._sample(line, mapped(self._slot, chunk.pass_), time_ns)

    def _add_pauses(self, chunk: Chunk, line: Integers, zone: Integers) -> None:
        """Book the time from one of the model's ops to the next on the later one."""
        pause_ns = integers(chunk.rows["start_ns"])[1:] - integers(chunk.rows["end_ns"])[:-1]
        counts = (np.diff(chunk.pass_) == 0) & (zone[1:] + zone[:-1] == 0) & (pause_ns > 0)
        later, earlier = line[1:][counts], line[:-1][counts]
        self.by_line.add(later, pause=pause_ns[counts])
        self.by_line.keep_highest(later, "follows", earlier)

    def _add_regions(self, rank: int, chunk: Chunk) -> None:
        times = regions.thread_times(chunk.rows)
        found = regions.regions_of(chunk.rows, times)
        part = self._parts(chunk.pass_)

        # A region of one thread is serial time, which is what the regions leave of an op.
        is_team = found.threads > 1
        if not is_team.any():
            return
        row, in_team = found.example_row[is_team], is_team[found.region_of_row]
        call, op = (integers(chunk.rows[name])[row] for name in ("call", "op"))
        line = self._lines(part[row], chunk.place[row], call, self._zones.of(op))
        shares = {name: ns[is_team] for name, ns in found.times.items()}
        self.by_line.add(line, **shares)
        self.by_pass.add(chunk.pass_[row], parallel=np.sum([shares[name] for name in times], 0))

        def thread_number(part: int, thread: int) -> int:
            return self.threads.setdefault((part, rank, thread), len(self.threads))

        thread = mapped(thread_number, part[in_team], integers(chunk.rows["thread"])[in_team])
        self.by_thread.add(thread, **{name: ns[in_team] for name, ns in times.items()})

    def _part(self, pass_: int) -> int:
        return self.parts.setdefault(self.reader.passes[pass_].part, len(self.parts))

    def _parts(self, passes: Integers) -> Integers:
        return mapped(self._part, passes)

    def _lines(self, part: Integers, place: Integers, call: Integers, zone: Integers) -> Integers:
        # Packed into one number, which is several times quicker to look up than four.
        places = len(self.reader.places)

        def number(packed: int) -> int:
            rest, zone = divmod(packed, ZONES)
            rest, call = divmod(rest, LAST_CALL + 1)
            line = Line(*divmod(rest, places), call, zone)
            return self.lines.setdefault(line, len(self.lines))

        calls = (part * places + place) * (LAST_CALL + 1) + np.clip(call, 0, LAST_CALL)
        return mapped(number, calls * ZONES + zone)

    def _slot(self, pass_: int) -> int:
        rank, round, part, _ = self.reader.passes[pass_]
        slots = self.slots[self._part(pass_)]
        if (rank, round) not in slots:
            stride = max(math.ceil(self.reader.rounds.count(part) / SAMPLED_ROUNDS), 1)
            slot, skipped = divmod(len(slots), stride)
            slots[rank, round] = -1 if skipped or slot >= SAMPLED_ROUNDS else slot
        return slots[rank, round]

    def _sample(self, line: Integers, slot: Integers, time_ns: Integers) -> None:
        self._make_room(int(slot.max()) + 1)
        kept = slot >= 0
        cell = line[kept] * self.samples.shape[1] + slot[kept]
        np.add.at(self.samples.reshape(-1), cell, time_ns[kept].astype(np.float32))

    def _make_room(self, slots: int) -> None:
        missing = np.maximum(np.subtract((len(self.lines), slots), self.samples.shape), 0)
        if missing.any():
            self.samples = np.pad(self.samples, [(0, count) for count in missing])


def is_device(backend: str | None) -> bool:
    return (backend or "unseen").casefold() not in ("cpu", "unseen", "blas")


def _memory(chunk: Chunk) -> Integers:
    """Return the live bytes, or -1 if unknown. Backward may free more than the round has made."""
    column = chunk.rows["memory_bytes"]
    known = column.is_valid().to_numpy(zero_copy_only=False)
    return np.where(known, np.maximum(integers(column), 0), -1)
