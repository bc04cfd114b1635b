"""A round, and the counts that tell its ops apart."""

import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from opscope.ops.identity import PHASES, Phase
from opscope.ops.observer import Observer
from opscope.ops.op import Op
from opscope.ops.unit import Unit

if TYPE_CHECKING:
    from opscope.ops.trails import Trail
    from opscope.ops.tree import Tree


class Rounds:
    """Numbers the rounds of one root."""

    def __init__(self) -> None:
        self.count = 0
        self.open: dict[int, Round] = {}
        self.lock = threading.Lock()


class Round:
    """One forward call of a root, with any calls of its submodules that led up to it."""

    def __init__(self, tree: "Tree", rank: int, input_device: str) -> None:
        self.tree = tree
        self.rank = rank
        self.input_device = input_device
        self.observer: Observer | None = None
        self.trail: Trail | None = None
        self.has_root = False
        # The submodules called from outside so far, and the bare `forward()` that called them.
        self.entered_by: set[Unit] = set()
        self.forward_frame: FrameType | None = None
        self.calls: dict[Phase, dict[object, int]] = {phase: {} for phase in PHASES}
        # Kernels that ran above the layers share the layers' numbering.
        self.loose_kernels = 0
        # Time spent in observers; only counted when there are several.
        self.overhead_ns = 0
        self._reserved: dict[Unit, int] = {}
        self._devices: dict[Unit, str] = {}
        with tree.rounds.lock:
            self.number = tree.rounds.count
            tree.rounds.count += 1
            tree.rounds.open[self.number] = self

    def close(self) -> None:
        self.forward_frame = None
        self.tree.rounds.open.pop(self.number, None)

    def commit(self) -> None:
        try:
            if self.observer is not None:
                self.observer.commit()
        except Exception as fault:
            self.fail(fault)

    def report_exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        try:
            if self.observer is not None:
                self.observer.exit(op, result, error)
        except Exception as fault:
            self.fail(fault)

    def fail(self, error: Exception) -> None:
        observer, self.observer = self.observer, None
        if observer is not None:
            observer.abort(error)

    def next_call(self, phase: Phase, key: object) -> int:
        calls = self.calls[phase]
        call = calls.get(key, 0)
        calls[key] = call + 1
        return call

    def next_execution(self, unit: Unit) -> int:
        if not 0 <= self.number - unit.last_round <= 1:
            return self._execution_out_of_turn(unit)
        unit.last_round = self.number
        unit.executions += 1
        return unit.executions - 1

    def _execution_out_of_turn(self, unit: Unit) -> int:
        # When one thread overtakes another, the older round keeps the older number. Otherwise
        # "execution 0" would be half of one request and half of the next.
        with self.tree.rounds.lock:
            if unit in self._reserved:
                return self._reserved.pop(unit)
            for older in list(self.tree.rounds.open.values()):
                if unit.last_round < older.number < self.number:
                    older._reserved[unit] = unit.executions
                    unit.executions += 1
            unit.last_round = max(unit.last_round, self.number)
            unit.executions += 1
            return unit.executions - 1

    def device_of(self, unit: Unit) -> str:
        """Return where a module's parameters are or, if it has none, those of its holder."""
        if unit not in self._devices:
            module = unit.module()
            parameter = next(module.parameters(), None) if module is not None else None
            if parameter is not None and not parameter.is_meta:
                self._devices[unit] = str(parameter.device)
            else:
                holder = unit.parent
                self._devices[unit] = self.device_of(holder) if holder else self.input_device
        return self._devices[unit]
