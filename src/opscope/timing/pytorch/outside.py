"""Finds a place for the kernels that run outside the model: the loss, sampling, the optimiser."""

import threading
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opscope.ops.identity import Phase
from opscope.ops.op import Op
from opscope.ops.round import Round
from opscope.ops.unit import Unit
from opscope.torch_private.autograd import running_node
from opscope.torch_private.compiler import is_capturing_graph, never_compile

OUTSIDE, OPTIMIZER = "(outside)", "(optimizer)"


class Outside(threading.local):
    """They take the root's path and the last round. Before the first, they are not timed."""

    def __init__(self, units: dict[tuple[Unit, str], Unit]) -> None:
        self._units = units
        self._round: Round | None = None
        self._layer = OUTSIDE
        self._holders: dict[tuple[str, Phase], Op] = {}

    def follow(self, round: Round | None) -> None:
        # A loss that is a module has rounds of its own, but the step is the model's.
        if round is None or self._round is None or _is_main(round) or not _is_main(self._round):
            self._round, self._layer, self._holders = round, OUTSIDE, {}

    def holder(self) -> Op | None:
        round = self._round
        if round is None or is_capturing_graph():
            return None
        phase: Phase = "forward" if running_node() is None else "backward"
        if (self._layer, phase) not in self._holders:
            root = round.tree.root
            unit = self._units.setdefault((root, self._layer), Unit(root.path, self._layer, None))
            self._holders[self._layer, phase] = Op(round, unit, phase, 0, 0, None)
        return self._holders[self._layer, phase]

    def hook_optimizers(self) -> list[Any]:
        """Return the handles that undo it."""

        def enter(*_: Any) -> None:
            if not is_dynamo_compiling():
                self._layer = OPTIMIZER

        def leave(*_: Any) -> None:
            if not is_dynamo_compiling():
                self._layer = OUTSIDE

        never_compile(enter, nor_callees=True)
        never_compile(leave, nor_callees=True)
        return [register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(leave)]


def is_outside(unit: Unit) -> bool:
    return unit.type_name in (OUTSIDE, OPTIMIZER)


def _is_main(round: Round) -> bool:
    return not round.tree.prefix
