"""Times each module on the calling thread."""

from time import monotonic_ns
from typing import Any

import pyarrow as pa
import torch

from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.store.recording import Recording
from opscope.store.schema import SCHEMAS


class ModuleTimer(Observer):
    """Watches one round. Put it last in a fanout, so that it is the nearest to the op."""

    inner_values = False

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._running: dict[Op, tuple[int, int]] = {}
        self._rows: list[dict[str, Any]] = []

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.phase == "forward":
            entered_ns = monotonic_ns()
            _wait_for_device(op)
            start_ns = monotonic_ns()
            # The fanout is about to count all of this call as overhead, though it came before.
            self._running[op] = start_ns, op.round.overhead_ns + start_ns - entered_ns

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        if op not in self._running:
            return
        overhead_ns = op.round.overhead_ns
        end_ns = monotonic_ns() + _wait_for_device(op)
        start_ns, overhead_before_ns = self._running.pop(op)
        self._rows.append(
            {
                "path": op.unit.path,
                "phase": op.phase,
                "round": op.round.number,
                "call": op.call,
                "rank": self._recording.writer().rank,
                "thread": 0,
                "start_ns": start_ns,
                "sync_ns": end_ns,
                "end_ns": end_ns,
                "overhead_ns": overhead_ns - overhead_before_ns,
            }
        )

    def commit(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._recording.commit(
                {"timings": pa.RecordBatch.from_pylist(rows, SCHEMAS["timings"])}
            )

    def abort(self, error: Exception) -> None:
        self._recording.abort(error)


def _wait_for_device(op: Op) -> int:
    """Return how long it took."""
    device = op.round.device_of(op.unit)
    if device.startswith(("cpu", "meta")):
        return 0
    start_ns = monotonic_ns()
    torch.accelerator.synchronize(device)
    waited_ns = monotonic_ns() - start_ns
    # That was the model's work, though it is about to be counted as an observer's.
    op.round.overhead_ns -= waited_ns
    return waited_ns
