"""A profile as lanes, one for each thread, in which no two stretches overlap."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from opscope.timing import regions
from opscope.timing.choice import layer_name
from opscope.timing.columns import Integers, integers, mapped
from opscope.timing.ledger import is_device
from opscope.timing.reader import Chunk, Reader
from opscope.timing.timeline import origins_ns, pass_title
from opscope.timing.tree import op_name

KINDS = ("round or layer", "work", "serial", "wake-up", "barrier", "threads unseen")
_WHOLE, _WORK, _SERIAL, _WAKE_UP, _BARRIER, _UNSEEN = range(len(KINDS))
_SPAN_COLUMNS = ("state", "layer", "backend", "start_ns", "end_ns")
# Where a lane stands among its caller's. Threads stand by their numbers.
_ROUNDS_AT, _LAYERS_AT, _DEVICES_AT = -2, -1, 1 << 30


class Lane(NamedTuple):
    rank: int
    caller: str
    position: int
    name: str


class Label(NamedTuple):
    text: str
    name: str | None


class _Ops(NamedTuple):
    op: Integers
    pass_: Integers
    start_ns: Integers
    end_ns: Integers
    lane: Integers
    kind: Integers
    label: Integers
    layer: Integers


class Lanes:
    def __init__(self, reader: Reader, ranks: Collection[int], last_round: int) -> None:
        self._reader, self._last_round = reader, last_round
        self.lanes: dict[Lane, int] = {}
        self.labels: dict[Label, int] = {}
        # The bounds of each rank's rounds.
        self.bounds_ns: dict[tuple[int, int], tuple[int, int]] = {}
        parts = [np.zeros((5, 0), np.int64)]
        for rank, origin_ns in origins_ns(reader.store).items():
            self._origin_ns = origin_ns
            for part in self._of_rank(rank) if rank in ranks else ():
                parts.append(part[:, part[1] > part[0]])
        # Its rows are start, end, lane, kind and label.
        self.stretches: Integers = np.hstack(parts)

    def _of_rank(self, rank: int) -> Iterator[Integers]:
        chunks = (c.where(c.has("state", "ran")) for c in self._read("spans", rank, _SPAN_COLUMNS))
        if not (found := [self._ops(chunk) for chunk in chunks if len(chunk.rows)]):
            return
        columns = np.hstack(found)
        ops = _Ops(*columns[:, np.argsort(columns[0], kind="stable")])
        yield from self._rounds_and_layers(ops)
        # The caller works alone from an op's start, or a region's end, until the next fork or end.
        edges = [np.stack([np.arange(len(ops.op)), ops.start_ns, ops.end_ns])]
        for chunk in self._read("timings", rank, regions.COLUMNS, having="region"):
            stretches, interruptions = self._regions(chunk, ops)
            edges.append(interruptions)
            yield stretches
        index, resumes_ns, stops_ns = np.hstack(edges)
        by_start, by_end = np.lexsort((resumes_ns, index)), np.lexsort((stops_ns, index))
        alone = (column[index[by_start]] for column in (ops.lane, ops.kind, ops.label))
        yield np.stack([resumes_ns[by_start], stops_ns[by_end], *alone])

    def _read(
        self, table: str, rank: int, columns: tuple[str, ...], having: str | None = None
    ) -> Iterator[Chunk]:
        for chunk in self._reader.read(table, rank, columns, having):
            if (is_wanted := integers(chunk.rows["round"]) <= self._last_round).any():
                yield chunk.where(is_wanted)

    def _ops(self, chunk: Chunk) -> Integers:
        def lane(pass_: int, backend: str | None) -> int:
            if is_device(backend):
                return self._lane(pass_, _DEVICES_AT, str(backend))
            return self._lane(pass_, 0, "thread 0")

        def label(place: int, layer: str | None) -> int:
            return self._named(op_name(layer_name(layer), *self._reader.places[place]))

        rows = chunk.rows
        return np.stack(
            [
                integers(rows["op"]),
                chunk.pass_,
                *(integers(rows[name]) - self._origin_ns for name in ("start_ns", "end_ns")),
                mapped(lane, chunk.pass_, rows["backend"]),
                mapped(_kind_of_op, rows["backend"]),
                mapped(label, chunk.place, rows["layer"]),
                mapped(lambda layer: self._named(layer_name(layer)), rows["layer"]),
            ]
        )

    def _rounds_and_layers(self, ops: _Ops) -> Iterator[Integers]:
        """Each is drawn from the first to the last of a run of its ops."""
        lane = mapped(lambda pass_: self._lane(pass_, _ROUNDS_AT, "rounds"), ops.pass_)
        order = np.lexsort((ops.start_ns, lane))
        ops, lane = _Ops(*np.stack(ops)[:, order]), lane[order]

        def runs(*keys: Integers) -> tuple[Integers, Integers, Integers]:
            first = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
            return first, ops.start_ns[first], np.maximum.reduceat(ops.end_ns, first)

        first, start_ns, end_ns = runs(ops.pass_)
        passes = ops.pass_[first]
        for pass_, start, end in np.stack([passes, start_ns, end_ns]).T.tolist():
            key = self._reader.passes[pass_][:2]
            earliest, latest = self.bounds_ns.get(key, (start, end))
            self.bounds_ns[key] = min(earliest, start), max(latest, end)
        yield _stacked(start_ns, end_ns, lane[first], _WHOLE, mapped(self._round, passes))

        first, start_ns, end_ns = runs(ops.pass_, ops.layer)
        lane = mapped(lambda pass_: self._lane(pass_, _LAYERS_AT, "layers"), ops.pass_[first])
        yield _stacked(start_ns, end_ns, lane, _WHOLE, ops.layer[first])

    def _regions(self, chunk: Chunk, ops: _Ops) -> tuple[Integers, Integers]:
        """Return the threads' stretches, and the op, end and fork of each of the caller's."""
        rows = chunk.rows
        times = regions.thread_times(rows)
        found = regions.regions_of(rows, times)
        op, thread = integers(rows["op"]), integers(rows["thread"])
        index = np.minimum(np.searchsorted(ops.op, op), len(ops.op) - 1)
        # A region of one thread is serial time, and a kill can leave a region without its op.
        kept = (found.threads[found.region_of_row] > 1) & (ops.op[index] == op)
        start, sync, end = (
            integers(rows[name]) - self._origin_ns for name in ("start_ns", "sync_ns", "end_ns")
        )
        # Only the sum of a share's inner waits is known, so they stand at its end.
        fork, waits_from = start - times["wake_up"], np.maximum(sync - times["inner_wait"], start)
        steps = {_WAKE_UP: (fork, start), _WORK: (start, waits_from), _BARRIER: (waits_from, end)}
        lane = mapped(lambda pass_, n: self._lane(pass_, n, f"thread {n}"), chunk.pass_, thread)
        label = ops.label[index]
        parts = [_stacked(*bounds, lane, kind, label)[:, kept] for kind, bounds in steps.items()]
        return np.hstack(parts), np.stack([index, end, fork])[:, kept & (thread == 0)]

    def _lane(self, pass_: int, position: int, name: str) -> int:
        found = self._reader.passes[pass_]
        lane = Lane(found.rank, found.facts.caller, position, name)
        return self.lanes.setdefault(lane, len(self.lanes))

    def _round(self, pass_: int) -> int:
        label = Label(pass_title(self._reader, pass_), None)
        return self.labels.setdefault(label, len(self.labels))

    def _named(self, name: str) -> int:
        return self.labels.setdefault(Label(name, name), len(self.labels))


def _kind_of_op(backend: str | None) -> int:
    return _SERIAL if backend == "cpu" else _WORK if is_device(backend) else _UNSEEN


def _stacked(
    start: Integers, end: Integers, lane: Integers, kind: int, label: Integers
) -> Integers:
    return np.stack([start, end, lane, np.full(len(start), kind), label])
