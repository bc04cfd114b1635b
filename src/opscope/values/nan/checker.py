"""Reads each kernel's outputs, and hands the rare non-finite one to the judge."""

import threading
from typing import Any

from torch import Tensor, UntypedStorage

from opscope.kernels.peaks import fetch, peak_of
from opscope.kernels.strided import ISA
from opscope.ops.arguments import Keyed, output_tensors
from opscope.torch_private.compiler import is_capturing_graph
from opscope.torch_private.dispatcher import unobserved
from opscope.values.nan.backups import Backups
from opscope.values.nan.bounds import foreseen_peak
from opscope.values.nan.events import Event, Operand, operands_of, traits_of
from opscope.values.nan.history import History
from opscope.values.nan.judge import Judge
from opscope.values.nan.ledger import Lead, Ledger
from opscope.values.nan.owners import Owners

# A device is waited for once this much is queued. Its tensors are kept alive until then.
_MAX_QUEUED, _MAX_QUEUED_BYTES = 512, 1 << 30


class Checker:
    """Any method but `enter` may raise AlarmError."""

    def __init__(self, owners: Owners) -> None:
        self.history = History()
        self._ledger = Ledger()
        self._judge, self._backups = Judge(self._ledger, owners), Backups(self._ledger)
        self._lock = threading.RLock()
        self._queue: list[Event] = []
        self._queued: dict[UntypedStorage | None, list[Operand]] = {}
        self._queued_bytes = 0

    def enter(self, event: Event, tensors: Keyed) -> None:
        kernel = event.kernel
        if kernel is not None and traits_of(kernel).is_blank:
            return
        event.inputs = inputs = operands_of(tensors)
        if kernel is None:
            return
        traits = traits_of(kernel)
        unread = traits.unread | {"self"} if ("beta", 0) in event.scalars else traits.unread
        for operand in inputs if unread else ():
            operand.is_read = operand.argument not in unread
        if kernel.is_collective:
            return

        # By the time that a queued kernel is judged, its inputs may hold other values.
        will_wait = bool(self._queue) or any(map(_is_on_device, inputs))
        if will_wait and is_capturing_graph():
            return
        for operand in inputs if will_wait else ():
            if operand.is_float and operand.is_read:
                operand.reading = peak_of(operand.values)
        writes = event.writes
        written = [o for o in inputs if o.argument in writes] if writes else []
        if written:
            event.outputs = [
                Operand(o.key, index, o.values, o.storage, True, o.is_parameter)
                for index, o in enumerate(written)
                if o.is_float
            ]
            for operand in written if self._queued else ():
                for earlier in self._queued.pop(operand.storage, ()):
                    earlier.is_lost = True
            self._backups.make(event, written, traits.is_tame, lasting=will_wait)

    def exit(self, event: Event, result: Any) -> None:
        kernel = event.kernel
        # An `out=` may have been resized, so what is returned goes before what was passed.
        returned = [o for o in operands_of(_numbered(result)) if o.is_float]
        if returned:
            storages = {operand.storage for operand in returned}
            others = [o for o in event.outputs if o.storage not in storages]
            for index, operand in enumerate(others, returned[-1].index + 1):
                operand.index = index
            event.outputs = returned + others
        if kernel is not None and kernel.is_collective and not event.outputs:
            event.outputs = [operand for operand in event.inputs if operand.is_float]
        if not event.outputs:
            return

        will_wait = bool(self._queue) or any(map(_is_on_device, event.outputs))
        if will_wait and is_capturing_graph():
            return
        if not will_wait and (peak := foreseen_peak(event, self._ledger)) is not None:
            event.outputs[0].reading = peak, 0
        elif _unread_as(event) is None:
            for output in event.outputs:
                output.reading = peak_of(output.values)
        with self._lock:
            if will_wait:
                self._enqueue(event)
            else:
                self._conclude(event)

    def settle(self) -> None:
        """Judge what is queued. This is the only wait for a device, while all is finite."""
        with self._lock:
            events, self._queue, self._queued, self._queued_bytes = self._queue, [], {}, 0
            operands = (o for event in events for o in (*event.inputs, *event.outputs))
            waiting = {o: o.reading for o in operands if isinstance(o.reading, Tensor)}
            for operand, peak in zip(waiting, fetch(list(waiting.values())), strict=True):
                operand.reading = peak
            for event in events:
                self._conclude(event)

    def check_results(self, tensors: Keyed, is_loss: bool) -> None:
        self.settle()
        with self._lock, unobserved():
            for operand in operands_of(tensors):
                self._judge.check_result(operand, is_loss)

    def check_gradients(self) -> None:
        self.settle()
        with self._lock:
            self._judge.check_gradients()

    def _enqueue(self, event: Event) -> None:
        self._queue.append(event)
        for operand in (*event.inputs, *event.outputs):
            if operand.storage not in self._queued and not operand.is_parameter:
                self._queued_bytes += operand.values.nbytes
            # A backup has memory of its own, which no later kernel writes to.
            if operand.values.untyped_storage() is operand.storage:
                self._queued.setdefault(operand.storage, []).append(operand)
            else:
                self._queued_bytes += operand.values.nbytes
        if len(self._queue) >= _MAX_QUEUED or self._queued_bytes >= _MAX_QUEUED_BYTES:
            self.settle()

    def _conclude(self, event: Event) -> None:
        ledger, outputs = self._ledger, event.outputs
        if (unread := _unread_as(event)) is not None:
            for output in outputs:
                ledger.note_unread(output, unread)
            return

        # An optimiser's step counts would pass for the fastest growth of all.
        is_counter = not event.is_training and not outputs[0].values.dim() and event.writes
        if event.has_started and not is_counter:
            known = [p for o in event.inputs if o.is_read and (p := ledger.peak(o)) is not None]
            output_peak = max(output.peak[0] for output in outputs)
            self.history.add(event.moment[0], event.op, max(known, default=None), output_peak)
        leads: dict[Operand, Lead] = {}
        if any(output.peak[1] for output in outputs):
            with unobserved():
                for part in event.non_finite_parts():
                    lead = self._judge.lead_after(part)
                    leads |= {output: lead for output in part.outputs if output.peak[1]}
        for output in outputs:
            ledger.note_written(output, leads.get(output))


_BLANK, _RECEIVED = Lead("blank"), Lead("received")


def _unread_as(event: Event) -> Lead | None:
    """Return the lead of outputs that cannot be read yet."""
    if event.kernel is None:
        return None
    if event.kernel.is_collective:
        return _RECEIVED
    return _BLANK if traits_of(event.kernel).is_blank else None


def _numbered(result: Any) -> Keyed:
    """Key a returned list as an argument's is, so that their positions can be paired."""
    return [(key and f"result.{key}", tensor) for key, tensor in output_tensors(result)]


def _is_on_device(operand: Operand) -> bool:
    return ISA == "torch" or not operand.values.is_cpu
