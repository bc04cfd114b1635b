"""Turns a tape into rows of `spans` and `timings`, a column at a time."""

import itertools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.kernels.tape import Taken
from opscope.ops.identity import Phase
from opscope.ops.op import Op
from opscope.ops.unit import Unit
from opscope.store.schema import IDENTITY, SCHEMAS, batch_of
from opscope.timing.pytorch.counting import Integers
from opscope.timing.pytorch.devices import OnDevice, read_stamps
from opscope.timing.pytorch.outside import is_outside
from opscope.timing.pytorch.round_timer import RoundTimer
from opscope.timing.pytorch.signatures import Signatures

Mask = NDArray[np.bool_]
# Outside the model, a longer pause is the program waiting for something else, such as data.
_MAX_PAUSE_NS = 5_000_000


class Stretch(NamedTuple):
    """A span of the state `round`."""

    timer: RoundTimer
    phase: Phase
    number: int | None
    start_ns: int
    end_ns: int
    own_ns: int


class Places:
    """Numbers the modules that have held an op."""

    def __init__(self) -> None:
        self.numbers: dict[Unit, int] = {}
        self.paths = self.layers = pa.array([], pa.string())
        self.path_numbers, self.outside = np.zeros(0, np.int64), np.zeros(0, bool)

    def of(self, holders: list[Any]) -> Integers:
        numbers = self.numbers
        found = _numbered(map(attrgetter("unit"), holders), numbers)
        if len(numbers) > len(self.paths):
            self.paths = pa.array([unit.path for unit in numbers], pa.string())
            self.layers = pa.array(map(_layer_of, numbers), pa.string())
            self.path_numbers = self.paths.dictionary_encode().indices.to_numpy().astype(np.int64)
            self.outside = np.array([is_outside(unit) for unit in numbers])
        return found


def _numbered(keys: Iterable[Any], numbers: dict[Any, int]) -> Integers:
    """Number each key, adding the new ones to `numbers`, with no loop in Python over the rest."""
    keys = list(keys)
    for key in itertools.filterfalse(numbers.__contains__, keys):
        numbers[key] = len(numbers)
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))


def _layer_of(unit: Unit) -> str:
    if is_outside(unit):
        return unit.type_name
    return next((holder.path for holder in unit.lineage() if holder.level == "layer"), unit.path)


class Sheet:
    """The events of one tape, with all that is known of each."""

    def __init__(self, taken: Taken, places: Places, signatures: Signatures) -> None:
        self.events, self._shares, self._holders = taken
        self._places, self._signatures = places, signatures
        holder = self.events["holder"]
        self.place = places.of(self._holders)[holder]
        self.kernel = signatures.kernels_of(self.events["signature"])

        numbers: dict[tuple[Any, Phase], int] = {}
        keys = map(attrgetter("round.observer", "phase"), self._holders)
        self._pass = _numbered(keys, numbers)[holder]
        self._passes: list[tuple[RoundTimer, Phase]] = list(numbers)
        self.call, self._node = np.empty_like(holder), np.empty_like(holder)
        self._memory_bytes = self.events["peak_bytes"].copy()
        keys_of_calls = places.path_numbers[self.place] << 24 | self.kernel
        for number, (timer, phase) in enumerate(self._passes):
            own, counter = np.flatnonzero(self._pass == number), timer.calls[phase]
            self._node[own] = np.arange(counter.total, counter.total + len(own))
            self.call[own] = counter.number(keys_of_calls[own])
            self._memory_bytes[own] -= timer.first_bytes

        self._devices: list[str] = []
        self._backend = np.zeros_like(holder)  # 0 for the host, else a position in those plus 1
        if OnDevice in set(map(type, self._holders)):
            self._use_device_times()

    def holder(self, index: int) -> Op:
        holder = self._holders[self.events["holder"][index]]
        return holder.holder if isinstance(holder, OnDevice) else holder

    def stretches(self) -> list[Stretch]:
        """Cover the ops that ran in no forward call. The rest add to their call's own time."""
        start_ns, end_ns, own_ns = (self.events[name] for name in ("start_ns", "end_ns", "own_ns"))
        is_forward = np.array([phase == "forward" for _, phase in self._passes])[self._pass]
        outside = self._places.outside[self.place] & is_forward
        is_new = (self._pass[1:] != self._pass[:-1]) | (outside[1:] != outside[:-1])
        is_new |= outside[1:] & (start_ns[1:] - end_ns[:-1] > _MAX_PAUSE_NS)
        cuts = [0, *(np.flatnonzero(is_new) + 1).tolist(), len(outside)]

        found = []
        for first, last in itertools.pairwise(cuts):
            timer, phase = self._passes[self._pass[first]]
            if phase == "forward" and not outside[first]:
                timer.own_ns += int(own_ns[first:last].sum())
                continue
            bounds = int(start_ns[first:last].min()), int(end_ns[first:last].max())
            idle_ns = bounds[1] - bounds[0] - int((end_ns - start_ns)[first:last].sum())
            own = max(min(int(own_ns[first + 1 : last].sum()), idle_ns), 0)
            found.append(Stretch(timer, phase, None, *bounds, own))
        return found

    def tables(
        self, keep: Mask | None, rank: int, host: str, has_memory: bool
    ) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """Return the rows of `spans` and of `timings`. `host` is the backend of the CPU's ops."""
        kept: Any = slice(None) if keep is None else keep
        events, place, pass_ = self.events[kept], self.place[kept], self._pass[kept]
        shares = self._shares
        if keep is not None:
            shares = shares[np.repeat(keep, self.events["shares"])]
        backend, zeros = self._backend[kept], np.zeros(len(events), np.int64)
        shared = self._signatures.rows_of(events["signature"])
        spans = dict(zip(shared.schema.names, shared.columns, strict=True)) | {
            "path": self._places.paths.take(place),
            "phase": _texts([phase for _, phase in self._passes], pass_),
            "round": np.array([timer.number for timer, _ in self._passes])[pass_],
            "call": self.call[kept],
            "rank": zeros + rank,
            "op": events["number"],
            "node": self._node[kept],
            "layer": self._places.layers.take(place),
            "state": _texts(["ran"], zeros),
            "backend": _texts([host, *self._devices], backend),
            "start_ns": events["start_ns"],
            "end_ns": events["end_ns"],
            "overhead_ns": zeros,
            "memory_bytes": _nullable(self._memory_bytes[kept], (backend > 0) | has_memory),
        }
        span_rows = batch_of("spans", spans)

        identity = span_rows.select([*IDENTITY, "op", "overhead_ns"])
        if len(shares) > len(events):
            identity = identity.take(np.repeat(np.arange(len(events)), events["shares"]))
        timings = dict(zip(identity.schema.names, identity.columns, strict=True))
        timings |= {name: shares[name] for name in shares.dtype.names or ()}
        in_region = shares["region"] >= 0
        timings |= {name: _nullable(shares[name], in_region) for name in ("region", "fork_ns")}
        return span_rows, batch_of("timings", timings)

    def _use_device_times(self) -> None:
        holders = [self._holders[number] for number in self.events["holder"].tolist()]
        ops = {index: op for index, op in enumerate(holders) if isinstance(op, OnDevice)}
        self._devices = sorted({op.device for op in ops.values()})
        first_shares = np.cumsum(self.events["shares"]) - self.events["shares"]
        kept_shares = np.ones(len(self._shares), bool)
        bounds = read_stamps(list(ops.values()))
        for (index, op), (start_ns, end_ns) in zip(ops.items(), bounds, strict=True):
            event, first = self.events[index], first_shares[index]
            kept_shares[first + 1 : first + event["shares"]] = False
            event["start_ns"], event["end_ns"], event["shares"] = start_ns, end_ns, 1
            event["own_ns"] = 0  # The device works on while the host keeps its books.
            self._shares[first] = 0, -1, 0, start_ns, end_ns, end_ns, 0, 0
            timer = self._passes[self._pass[index]][0]
            timer.device_end_ns = max(timer.device_end_ns, end_ns)
            self._memory_bytes[index] = op.live_bytes - timer.first_device_bytes
            self._backend[index] = self._devices.index(op.device) + 1
        self._shares = self._shares[kept_shares]


def stretch_rows(
    stretches: list[Stretch], rank: int, host: str, next_number: Callable[[], int]
) -> pa.RecordBatch:
    rows = []
    for timer, phase, number, start_ns, end_ns, own_ns in stretches:
        rows.append(
            {
                "path": timer.root.path,
                "phase": phase,
                "round": timer.number,
                "call": timer.stretches[phase],
                "rank": rank,
                "op": next_number() if number is None else number,
                "layer": timer.root.path,
                "state": "round",
                "backend": host,
                "start_ns": start_ns,
                "end_ns": end_ns,
                "overhead_ns": own_ns,
            }
        )
        timer.stretches[phase] += 1
    return pa.RecordBatch.from_pylist(rows, SCHEMAS["spans"])


def _texts(texts: list[str], positions: Integers) -> pa.Array:
    if len(texts) == 1:
        return pa.repeat(pa.scalar(texts[0], pa.string()), len(positions))
    return pa.array(texts, pa.string()).take(positions)


def _nullable(values: Integers, is_valid: Mask) -> pa.Array:
    buffers = np.packbits(is_valid, bitorder="little"), np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.int64(), len(values), list(map(pa.py_buffer, buffers)))
