"""The profile of one process: it subscribes to the tracker, and writes the tape as it fills."""

import json
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import torch

from opscope.kernels import tape as native
from opscope.ops.dispatch import Kernel
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.selector import Selector
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.store.schema import SCHEMAS
from opscope.timing.pytorch.choosing import Chooser
from opscope.timing.pytorch.compiled import Whole
from opscope.timing.pytorch.devices import DeviceMemory, is_accelerator
from opscope.timing.pytorch.outside import Outside
from opscope.timing.pytorch.round_timer import RoundTimer
from opscope.timing.pytorch.rows import Places, Sheet, Stretch, stretch_rows
from opscope.timing.pytorch.sight import Sight
from opscope.timing.pytorch.signatures import Signatures
from opscope.torch_private.compiler import never_compile

# The tape is written out when it holds this many rows of `timings`, also within a round.
TAPE_ROWS = 1 << 14


class Profiler:
    def __init__(
        self,
        recording: Recording,
        roots: Roots,
        selectors: Sequence[Selector],
        warm_up: int | None,
        threads: int | None,
    ) -> None:
        """`warm_up` counts first rounds; with None, it is the first of each stage."""
        self.recording, self._roots = recording, roots
        self._chooser, self._warm_up = Chooser(selectors), warm_up
        self._sight = Sight(recording.notice, threads)
        self.refresh_hooks = self._sight.refresh
        self.signatures, self._places = Signatures(), Places()
        self.tape = native.Tape(
            torch.Tensor, TAPE_ROWS, self.signatures.of_kernel, self.flush, self.abort
        )
        # By id(operator), those that the native code can time alone.
        self.plain_kernels: dict[int, tuple[Kernel, Callable[..., Any]]] = {}
        self.uses_accelerator = False
        self.device_memory = DeviceMemory()
        self.outside = Outside({})
        self.running_nodes: dict[Op, Whole] = {}
        self._optimizer_hooks: list[Any] = []
        self._reset()
        _profilers.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._new_rounds: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._ended_calls: list[tuple[RoundTimer, int, int, int]] = []
        self._stages: Counter[tuple[str, str]] = Counter()
        self._dropped = self._unreported = 0
        self._described: object = None
        self._unmatched_at: object = None

    def start(self) -> None:
        self._sight.attach()
        self._optimizer_hooks = self.outside.hook_optimizers()

    def close(self) -> list[str]:
        """Detach, and explain whatever was asked for and never turned up."""
        try:
            self._end_abandoned_nodes()
            self.flush()
        finally:
            self.outside.follow(None)
            self._sight.detach()
            for hook in self._optimizer_hooks:
                hook.remove()
        if self._dropped:
            self.recording.notice(
                f"{self._dropped:,} thread events were dropped, as single ops opened more parallel "
                "regions than the buffer holds; the ops' own times are whole"
            )
        return list(self._save_unmatched().values()) if self._stages else []

    # What the tracker calls.

    def observe(self, round: Round) -> Observer | None:
        if self.recording.ended:
            self.outside.follow(None)
            return None
        try:
            self._end_abandoned_nodes()
            self._sight.begin_round()
            devices = round.input_device, round.device_of(round.tree.root)
            if torch.cuda.is_initialized() or any(map(is_accelerator, devices)):
                self.uses_accelerator = True
                self.plain_kernels.clear()
            self.outside.follow(round)
            return RoundTimer(self, round, counts_modules=bool(self._chooser.selectors))
        except Exception as fault:
            self.abort(fault)
            return None

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        self.recording.notice(text)

    def enter_outside(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """The timing mode sees to these itself."""

    def exit_outside(self, entered: Any, result: Any) -> None:
        pass

    def enter_backward(self, roots: Sequence[Any]) -> None:
        self._sight.refresh()

    def exit_backward(self) -> None:
        self.flush()

    def abort(self, error: Exception) -> None:
        self.recording.abort(error)

    # What a round's timer calls.

    def next_number(self) -> int:
        self.tape.next_number += 1
        return self.tape.next_number - 1

    def begin_round(self, row: dict[str, Any], settings: dict[str, Any]) -> None:
        with self._lock:
            stage = row["root"], row["stage"]
            is_first = not self._stages[stage]
            self._stages[stage] += 1
            is_warm_up = is_first if self._warm_up is None else row["round"] < self._warm_up
            only = [selector.text for selector in self._chooser.selectors]
            settings = {"runtime": "pytorch", **settings, "warm_up": is_warm_up, "only": only}
            self._new_rounds.append((row | {"first_op": self.tape.next_number}, settings))

    def end_call(self, timer: RoundTimer, number: int, start_ns: int, end_ns: int) -> None:
        with self._lock:
            self._ended_calls.append((timer, number, start_ns, end_ns))

    def flush(self) -> None:
        with self._lock:
            taken = native.take(self.tape)
            calls, self._ended_calls = self._ended_calls, []
            if not self.recording.ended and (taken.holders or calls):
                self._write(taken, calls)
                self.signatures.trim(self.tape.signatures)

    def describe_model(self) -> None:
        """Put the model's tree in the run, unless it is there as it stands."""
        versions = [tree.version for tree in self._roots.trees]
        if versions != self._described:
            self.recording.set_model(self._roots.describe())
            self._chooser.selection.forget_places()
            self._described = versions

    def _write(self, taken: native.Taken, calls: list[tuple[RoundTimer, int, int, int]]) -> None:
        rank, host = self.recording.writer().rank, self._sight.backend
        batches, spans, stretches = {}, [], []
        sheet = Sheet(taken, self._places, self.signatures) if taken.holders else None
        self.describe_model()
        if sheet is not None:
            units, names = list(self._places.numbers), self.signatures.kernel_names
            keep = self._chooser.mask(sheet, units, names)
            ops, batches["timings"] = sheet.tables(keep, rank, host, self._sight.sees_memory)
            spans, stretches = [ops], sheet.stretches()
            dropped = int(sheet.events["dropped"].sum())
            self._dropped += dropped
            self._unreported += dropped
        for timer, number, start_ns, end_ns in calls:
            end_ns = max(end_ns, timer.device_end_ns)
            stretches.append(Stretch(timer, "forward", number, start_ns, end_ns, timer.own_ns))
            timer.own_ns = 0
        if stretches:
            spans.append(stretch_rows(stretches, rank, host, self.next_number))
        batches["spans"] = pa.concat_batches(spans)
        if self._new_rounds:
            batches["rounds"] = self._round_rows(rank)
        self.recording.commit(batches)
        # Saved as it changes, since a worker may be killed and never close.
        if (state := (self._described, self._chooser.selection.count_idle())) != self._unmatched_at:
            self._unmatched_at = state
            self._save_unmatched()

    def _round_rows(self, rank: int) -> pa.RecordBatch:
        rows = []
        for row, settings in self._new_rounds:
            text = json.dumps(settings | {"dropped_events": self._unreported})
            rows.append(row | {"rank": rank, "settings": text})
            self._unreported = 0
        self._new_rounds = []
        return pa.RecordBatch.from_pylist(rows, SCHEMAS["rounds"])

    def _save_unmatched(self) -> dict[str, str]:
        launch, selection = current_launch(), self._chooser.selection
        idle = selection.idle(self._roots.units()) if selection.count_idle() else {}
        problems = self._roots.unmatched() | {
            selector.text: explanation
            for selector, explanation in idle.items()
            if selector.ranks is None or launch.rank in selector.ranks or launch.world_size == 1
        }
        self.recording.set_unmatched(problems)
        return problems

    def _end_abandoned_nodes(self) -> None:
        """A backward pass that raises leaves its node's op open."""
        for op, whole in list(self.running_nodes.items()):
            if whole.thread == threading.get_ident():
                self.running_nodes.pop(op).stop(list)

    def _leave_parents_events(self) -> None:
        self._reset()
        self.signatures.lock = threading.Lock()
        self.tape.take()
        self.outside.follow(None)


never_compile(Profiler.flush, nor_callees=True)
never_compile(Profiler.abort, nor_callees=True)

_profilers: weakref.WeakSet[Profiler] = weakref.WeakSet()


def _after_fork() -> None:
    for profiler in _profilers:
        profiler._leave_parents_events()


os.register_at_fork(after_in_child=_after_fork)
