"""Times ops on an accelerator with events in its stream, which are read once a round."""

import weakref
from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import Any

import torch
from torch import Tensor

from opscope.ops.op import Op
from opscope.torch_private.memory import storage_id


def is_accelerator(device: str) -> bool:
    return not device.startswith(("cpu", "meta"))


def accelerator_among(values: Iterable[Any]) -> str | None:
    """`values` are tensors, or the `device` that a factory was given."""
    devices = (str(v.device if isinstance(v, Tensor) else v) for v in values if v is not None)
    return next(filter(is_accelerator, devices), None)


def stamp(device: str) -> Any:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


class OnDevice:
    """Stands on the tape for the holder of one op that ran on an accelerator."""

    def __init__(self, holder: Op, device: str) -> None:
        self.holder, self.device = holder, device
        self.unit, self.round, self.phase = holder.unit, holder.round, holder.phase
        self.start: Any = None
        self.end: Any = None
        self.live_bytes = 0

    def begin(self) -> None:
        self.start = stamp(self.device)

    def finish(self, memory: "DeviceMemory", outputs: Iterable[Tensor]) -> None:
        self.end = stamp(self.device)
        self.live_bytes = memory.add(outputs)


def read_stamps(ops: Sequence[OnDevice]) -> list[tuple[int, int]]:
    """Wait for each device, and put the ops' starts and ends on the host's clock."""
    anchors = {}
    for device in {op.device for op in ops}:
        anchor = stamp(device)
        anchor.synchronize()
        anchors[device] = anchor, monotonic_ns()
    bounds = []
    for op in ops:
        anchor, anchor_ns = anchors[op.device]
        op.end.synchronize()  # It may be in another stream.
        start_ns = anchor_ns - round(op.start.elapsed_time(anchor) * 1e6)
        bounds.append((start_ns, start_ns + round(op.start.elapsed_time(op.end) * 1e6)))
    return bounds


class DeviceMemory:
    """Counts the storages that kernels have returned. The allocator is too slow to ask."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self._storages: dict[int, weakref.ref[Any]] = {}

    def ignore(self, tensors: Iterable[Tensor]) -> None:
        """An input that is not known is older than the profile, and so are its views."""
        for tensor in tensors:
            self._follow(tensor, counts=False)

    def add(self, tensors: Iterable[Tensor]) -> int:
        for tensor in tensors:
            self._follow(tensor, counts=not tensor.is_cpu)
        return self.live_bytes

    def _follow(self, tensor: Tensor, counts: bool) -> None:
        key = storage_id(tensor)
        if not key or key in self._storages:
            return
        storage = tensor.untyped_storage()
        size_bytes = storage.nbytes() if counts else 0

        def forget(_: object) -> None:
            del self._storages[key]
            self.live_bytes -= size_bytes

        self._storages[key] = weakref.ref(storage, forget)
        self.live_bytes += size_bytes
