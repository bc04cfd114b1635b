"""Traces what runs during a backward pass back to its round and its forward module.

Autograd numbers its nodes as it makes them, so the numbers noted as each module starts and ends
say which module made any node. Nothing is added to the graph.
"""

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opscope.ops.identity import Phase
from opscope.ops.op import Op, Round
from opscope.ops.source import caller_frames
from opscope.ops.unit import Unit
from opscope.torch_private import Node, next_node_number, node_number, running_node

# Rounds kept although no graph is seen to need them: a model may stash its loss, not return it.
_RECENT_TRAILS = 4


class Marks:
    """Which unit made each autograd node, over a stretch of one thread's work."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._units: list[Unit | None] = []

    def mark(self, unit: Unit | None, nodes_ago: int = 0) -> None:
        number = next_node_number() - nodes_ago
        self._numbers.append(max(number, self._numbers[-1]) if self._numbers else number)
        self._units.append(unit)

    def maker_of(self, number: int) -> Unit | None:
        position = bisect.bisect_right(self._numbers, number)
        return self._units[position - 1] if position else None

    def starts_after(self, number: int) -> bool:
        return self._numbers[:1] == [number + 1]


class Trail:
    """What a round's forward leaves behind for its backward passes."""

    def __init__(self, round: Round) -> None:
        self.round = round
        self.thread = threading.get_ident()
        self.marks = Marks()
        self.executions: dict[Unit, int] = {}

    def stand_in(self, unit: Unit, phase: Phase) -> Op:
        """Make an op to hold the kernels that run outside any call of their module."""
        return Op(self.round, unit, phase, 0, self.executions.get(unit, 0), None)


class Trails:
    """The trails of the observed rounds whose graphs are still alive."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Trail] = weakref.WeakValueDictionary()
        self._recent: deque[Trail] = deque(maxlen=_RECENT_TRAILS)

    def start(self, round: Round) -> Trail:
        trail = Trail(round)
        self._alive[id(trail)] = trail
        self._recent.append(trail)
        return trail

    def tie_to_graph(self, trail: Trail, outputs: Iterable[Tensor]) -> None:
        for output in outputs:
            node: Node = output.grad_fn
            if node is not None:
                node.metadata[id(trail)] = trail

    def nearest_first(self) -> list[Trail]:
        """Each thread numbers its own nodes, so this thread's trails are tried first."""
        trails = [trail for ref in self._alive.valuerefs()[::-1] if (trail := ref()) is not None]
        return sorted(trails, key=lambda trail: trail.thread != threading.get_ident())


class BackwardPass:
    """One call of `backward()` or `grad()`, with any that reentrant checkpoints nest in it."""

    def __init__(self, trails: list[Trail], builds_graph: bool) -> None:
        self.watches_kernels = any(
            (observer := trail.round.observer) and observer.kernels and observer.backward
            for trail in trails
        )
        self.touched: dict[Round, None] = {}
        self.when_done: list[Callable[[], None]] = []
        self.parameter_hooks: dict[tuple[int, Unit], Any] = {}
        self.parameter_owners: dict[int, tuple[Trail, Unit]] = {}
        # A nested pass walks the graph that the recomputation before it has just built.
        self.recomputed: Marks | None = None
        self.nested: list[tuple[Trail, Unit, Marks] | None] = []
        self._trails = trails
        self._builds_graph = builds_graph
        self._stand_ins: dict[tuple[Trail, Unit, Phase], Op] = {}

    def origin(self) -> tuple[Trail, Unit] | None:
        """Return the round and the module that made the node that is running."""
        node = running_node()
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self.parameter_owners.get(id(node.variable))
        if self.nested:
            if self.nested[-1] is None:
                return None
            trail, checkpointed, marks = self.nested[-1]
            return trail, marks.maker_of(node_number(node)) or checkpointed
        return self._forward_origin(node)

    def _forward_origin(self, node: Node) -> tuple[Trail, Unit] | None:
        number = node_number(node)
        for trail in self._trails:
            if (unit := trail.marks.maker_of(number)) is not None:
                return trail, unit
        return None

    def recomputing_trail(self) -> Trail | None:
        if (origin := self.origin()) is not None:
            return origin[0]
        # A reentrant checkpoint around the root makes its node just before the round starts.
        node = running_node()
        number = node_number(node) if node is not None else -1
        return next((trail for trail in self._trails if trail.marks.starts_after(number)), None)

    def recompute_marks(self) -> Marks:
        if self.recomputed is None:
            self.recomputed = Marks()
        return self.recomputed

    def enter_nested(self) -> None:
        trail, origin = self.recomputing_trail(), self.origin()
        marks, self.recomputed = self.recompute_marks(), None
        if trail is None:
            self.nested.append(None)
        else:
            self.nested.append((trail, origin[1] if origin else trail.round.tree.root, marks))

    def holder_of_kernel(self) -> Op | None:
        """Return the module op of a kernel that runs outside any module's call."""
        origin = self.origin()
        if origin is None:
            return None
        trail, unit = origin
        observer = trail.round.observer
        if observer is None or not observer.backward:
            return None

        phase: Phase = "backward"
        # A checkpoint may rerun a bare `forward`, and only a rerun turns gradients back on.
        if torch.is_grad_enabled() and not self._builds_graph:
            phase, unit = "recompute", _unit_on_stack(trail) or unit
            self.recompute_marks().mark(unit, nodes_ago=1)
        self.touched[trail.round] = None
        if (trail, unit, phase) not in self._stand_ins:
            self._stand_ins[trail, unit, phase] = trail.stand_in(unit, phase)
        return self._stand_ins[trail, unit, phase]

    def finish(self) -> None:
        for hook in self.parameter_hooks.values():
            hook.remove()
        for action in self.when_done:
            action()
        self.when_done.clear()


def _unit_on_stack(trail: Trail) -> Unit | None:
    for frame in caller_frames():
        if frame.f_code.co_name == "_engine_run_backward":
            return None
        if "forward" in frame.f_code.co_name:
            unit = trail.round.tree.units.get(id(frame.f_locals.get("self")))
            if unit is not None:
                return unit
    return None
