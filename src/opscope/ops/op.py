"""An op while it runs, the round that it runs in, and those who watch."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from opscope.ops.identity import PHASES, Phase
from opscope.ops.unit import Unit

if TYPE_CHECKING:
    from torch import Tensor

    from opscope.ops.backward import Trail
    from opscope.ops.dispatch import Kernel
    from opscope.ops.tree import Tree

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(eq=False, slots=True)
class Op:
    round: "Round"
    unit: Unit
    phase: Phase
    call: int
    # How often the module had run before; a kernel or a backward op has its module's count.
    execution: int
    parent: "Op | None"
    # These three are for kernels. `position` counts the kernels of one call of the module.
    kernel: str | None = None
    operator: "Kernel | None" = None
    position: int = 0
    kernels_run: int = 0

    @property
    def id(self) -> str | None:
        if self.kernel is None:
            return self.unit.id
        if self.unit.id is None:
            return str(self.round.tree.root.id_count + self.position)
        return f"{self.unit.id}_{self.unit.id_count + self.position}"

    def lineage(self) -> "Iterator[Op]":
        op: Op | None = self
        while op is not None:
            yield op
            op = op.parent


class Observer:
    """Watches one round, and later its backward passes. It must change nothing that it is shown.

    If a method raises, the tracker calls `abort` and lets the model run on.
    """

    kernels = False
    backward = False

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        """A module or a kernel is about to run."""

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        """It has returned, or raised."""

    def parameters_to_follow(self, unit: Unit) -> "Sequence[tuple[str, Tensor]] | None":
        """Name the parameters whose gradients are wanted, or return None to skip the module."""
        return None

    def gradient(self, op: Op, role: str, index: int, key: str, gradient: "Tensor") -> None:
        """A gradient has reached or left a module, or has been summed for its parameter."""

    def commit(self) -> None:
        """Control is about to return to the user's own code."""

    def abort(self, error: Exception) -> None:
        """Observing this round has failed, and nothing more of it will be shown."""


class Subscriber(Protocol):
    def observe(self, round: "Round") -> Observer | None:
        """Decide, once for the whole round, whether and how to watch it."""

    def wants_new_round(self) -> bool:
        """Say whether `observe` would now answer differently."""

    def notice(self, text: str) -> None:
        """Take note of something that could not be observed as usual."""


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
