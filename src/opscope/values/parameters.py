"""Reads and stores each parameter once, and again only when it has changed."""

import threading
from dataclasses import dataclass

from torch import Tensor

from opscope.kernels import strided
from opscope.kernels.strided import Memory, address_of, memory_of
from opscope.torch_private.memory import version_of
from opscope.values.reading import Memo, Reading, TensorReader
from opscope.values.tripwire import Tripwire, arm

# Up to this many values, checking the checksum at every use is cheap, and misses nothing.
_ALWAYS_CHECKED = 1 << 15

# Entries of dead parameters are dropped each time that this many new ones have come.
_PRUNE_SLACK = 1 << 14

_Place = tuple[object, ...]


@dataclass(eq=False, slots=True)
class Sighting:
    """A parameter as it was last read."""

    reading: Reading
    place: _Place
    version: int
    # Stands for the round that last made sure; None if it is checked at every use.
    checked_in: Memo | None
    wire: Tripwire | None
    probe: int
    views: dict[_Place, Reading]


class _Parameter:
    def __init__(self) -> None:
        self.sighting: Sighting | None = None
        self.memo = Memo()
        self.lock = threading.Lock()
        self.recently_used = True


class ParameterBook:
    def __init__(self) -> None:
        # Lifting a tripwire's mark is not thread-safe, so overlapping rounds must do without.
        self.may_arm = True
        # By id, with no reference: even a weak one makes `swap_tensors`, and so `.to()`, fail.
        # A new tensor may inherit an id, but nothing in an entry is used without being checked.
        self._parameters: dict[int, _Parameter] = {}
        self._prune_at = _PRUNE_SLACK

    def _entry(self, tensor: Tensor) -> _Parameter:
        if id(tensor) not in self._parameters and len(self._parameters) >= self._prune_at:
            self._parameters = {k: p for k, p in list(self._parameters.items()) if p.recently_used}
            self._prune_at = len(self._parameters) + _PRUNE_SLACK
            for kept in list(self._parameters.values()):
                kept.recently_used = False
        return self._parameters.setdefault(id(tensor), _Parameter())

    def sight(self, tensor: Tensor, reader: TensorReader, store: bool) -> Sighting:
        parameter = self._parameters.get(id(tensor)) or self._entry(tensor)
        parameter.recently_used = True
        memory = memory_of(tensor)
        last = parameter.sighting
        suffices = last and (last.reading[2] is not None or not store)
        if last and suffices and _is_current(last, tensor, memory, reader.memo):
            return last
        if last and suffices and last.checked_in is None and memory and memory == last.place:
            # A small one. The same summary object comes back only for the same checksum.
            summary = strided.summarise(*memory, 1, parameter.memo.summaries)
            if summary is last.reading[1]:
                return last
        with parameter.lock:
            parameter.sighting = self._read_again(parameter, tensor, memory, reader, store)
            return parameter.sighting

    def _read_again(
        self,
        parameter: _Parameter,
        tensor: Tensor,
        memory: Memory | None,
        reader: TensorReader,
        store: bool,
    ) -> Sighting:
        place = place_of(tensor, memory)
        trusted = bool(place[0]) and (not tensor.is_cpu or tensor.numel() > _ALWAYS_CHECKED)
        # Armed before the read, so that no write falls between the two.
        wire = arm(tensor) if trusted and memory and self.may_arm else None
        probe = strided.probe(*memory) if wire and memory else 0
        for earlier in (parameter.memo.summaries, parameter.memo.payloads):
            while len(earlier) > 1:
                del earlier[next(iter(earlier))]  # type: ignore[arg-type]
        reading = reader.read_at(tensor, memory, store, parameter.memo)

        last = parameter.sighting
        views = last.views if last and (last.reading, last.place) == (reading, place) else {}
        checked_in = reader.memo if trusted else None
        version = version_of(tensor) if trusted else 0
        return Sighting(reading, place, version, checked_in, wire, probe, views)


def place_of(tensor: Tensor, memory: Memory | None) -> _Place:
    if memory is not None:
        return memory
    address = address_of(tensor)
    return (address, tensor.dtype, tensor.shape, tensor.stride()) if address else (0,)


def _is_current(last: Sighting, tensor: Tensor, memory: Memory | None, round: Memo) -> bool:
    if last.checked_in is None or last.place != place_of(tensor, memory):
        return False
    if last.wire is None or memory is None:
        return last.checked_in is round and last.version == version_of(tensor)
    if not last.wire.is_intact(tensor):
        return False
    # The probe is for pointers that were taken before the wire was set.
    if last.checked_in is not round and last.probe != strided.probe(*memory):
        return False
    last.checked_in = round
    return True
