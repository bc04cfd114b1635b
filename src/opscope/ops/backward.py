"""One backward pass: which round and which module each thing that runs in it belongs to."""

from collections.abc import Callable
from typing import Any

import torch

from opscope.ops.identity import Phase
from opscope.ops.op import Op
from opscope.ops.round import Round
from opscope.ops.source import caller_frames
from opscope.ops.trails import Marks, Trail
from opscope.ops.tree import Tree, parameters_in
from opscope.ops.unit import Unit
from opscope.torch_private.autograd import BACKWARD_ENTRY, Node, node_number, running_node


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
        # A nested pass walks the graph that the recomputation before it has just built.
        self.recomputed: Marks | None = None
        self.nested: list[tuple[Trail, Unit, Marks] | None] = []
        self._trails = trails
        self._last_trail: Trail | None = None
        self._owners: dict[Tree, dict[int, Unit]] = {}
        self._builds_graph = builds_graph
        self._stand_ins: dict[tuple[Trail, Unit, Phase], Op] = {}

    def origin(self) -> tuple[Trail, Unit] | None:
        """Return the round and the module that made the node that is running."""
        node = running_node()
        if node is None:
            return None
        if hasattr(node, "variable"):
            return self._parameter_origin(node.variable)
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

    def _parameter_origin(self, parameter: torch.Tensor) -> tuple[Trail, Unit] | None:
        """The node that adds to `.grad` has no number; it runs right after a user of its leaf."""
        # No kernel has been seen if that user was compiled.
        trail = self._last_trail or next(iter(self._trails), None)
        if trail is None:
            return None
        tree = trail.round.tree
        if tree not in self._owners:
            units = reversed(list(tree.root.walk()))  # So that a tied weight's first name wins.
            self._owners[tree] = {id(p): unit for unit in units for _, p in parameters_in(unit)}
        unit = self._owners[tree].get(id(parameter))
        return None if unit is None else (trail, unit)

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
        try:
            return self._find_holder()
        except Exception as fault:
            for trail in self._trails:
                trail.round.fail(fault)
            return None

    def _find_holder(self) -> Op | None:
        origin = self.origin()
        if origin is None:
            return None
        trail, unit = origin
        self._last_trail = trail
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
        if frame.f_code.co_name == BACKWARD_ENTRY[1]:
            return None
        if "forward" in frame.f_code.co_name:
            unit = trail.round.tree.units.get(id(frame.f_locals.get("self")))
            if unit is not None:
                return unit
    return None
