"""What a forward pass leaves behind, so that its backward pass can be traced to it.

Autograd numbers its nodes as it makes them, so the numbers noted as each module starts and ends
say which module made any node. Nothing is added to the graph.
"""

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from torch import Tensor

from opscope.ops.identity import Phase
from opscope.ops.op import Op
from opscope.ops.round import Round
from opscope.ops.unit import Unit
from opscope.torch_private.autograd import Node, next_node_number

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
