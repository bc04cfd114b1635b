"""Recognises parameters, and views of them, among the tensors that kernels are given."""

import array
import bisect
import functools
import itertools
from collections.abc import Iterable

from torch import Tensor

from opscope.kernels.strided import Memory, address_of
from opscope.values.parameters import ParameterBook, Sighting, place_of
from opscope.values.reading import Reading, Tape, TensorReader, kind_of

# Decoding takes a new slice of a table of positions at every step.
_MAX_VIEWS = 1024


class ParameterViews:
    """Serves one commit of a round. A view shares its parameter's payload."""

    def __init__(
        self, book: ParameterBook, reader: TensorReader, tensors: Iterable[Tensor]
    ) -> None:
        self._book, self._reader = book, reader
        self._armed: dict[int, Sighting] = {}
        by_start = {start: tensor for tensor in tensors if (start := address_of(tensor))}
        self._starts = sorted(by_start)
        self._ends = [start + by_start[start].nbytes for start in self._starts]
        self._parameters = [by_start[start] for start in self._starts]

    def divert(self, tape: Tape) -> Tape:
        """Return a tape that leaves the parameters' memory to this."""
        spans = array.array("Q", itertools.chain(*zip(self._starts, self._ends, strict=True)))
        read = functools.partial(self._read, tape.payloads is not None)
        return tape._replace(set_aside=spans.tobytes(), read_slowly=read)

    def _read(self, store: bool, tensor: Tensor, memory: Memory | None) -> Reading:
        address = memory[0] if memory else address_of(tensor)
        # A linear layer shows its weight three times. After the first, only the wire is asked.
        armed = self._armed.get(address)
        if armed and armed.wire and armed.wire.is_intact(tensor):
            if memory == armed.place:
                return armed.reading
            if memory in armed.views:
                return armed.views[memory]
        position = bisect.bisect_right(self._starts, address) - 1
        if position >= 0 and address < self._ends[position]:
            reading = self._read_view(position, tensor, memory, store)
            if reading is not None:
                return reading
        return self._reader.read_at(tensor, memory, store, self._reader.memo)

    def _read_view(
        self, position: int, tensor: Tensor, memory: Memory | None, store: bool
    ) -> Reading | None:
        whole, start = self._parameters[position], self._starts[position]
        sighting = self._book.sight(whole, self._reader, store)
        self._armed[start] = sighting
        place = place_of(tensor, memory)
        if place == sighting.place:
            return sighting.reading
        if place in sighting.views:
            return sighting.views[place]

        size, offset = tensor.itemsize, address_of(tensor) - start
        strides = [stride * size for stride in tensor.stride()]
        last = sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
        end = offset + last + size
        if sighting.place[0] != start or not whole.is_contiguous() or end > whole.nbytes:
            return None
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return None
        _, summary, _ = self._reader.read_at(tensor, memory, False, self._reader.memo)
        kind = kind_of(tensor.dtype, tensor.shape, tensor.device, None, (size, offset, *strides))
        if len(sighting.views) > _MAX_VIEWS:
            sighting.views.clear()
        reading = sighting.views[place] = kind, summary, sighting.reading[2]
        return reading
