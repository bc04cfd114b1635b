"""Where each thread is in a model."""

import threading

from opscope.ops.identity import Phase
from opscope.ops.op import Op
from opscope.ops.round import Round
from opscope.ops.trails import Marks
from opscope.ops.tree import Tree
from opscope.ops.unit import Unit


class Position:
    __slots__ = ("is_helper", "is_watched", "marks", "op", "phase", "round", "waiting", "wrapped")

    def __init__(self) -> None:
        self.round: Round | None = None
        self.phase: Phase = "forward"
        self.op: Op | None = None
        # Set while a graph is being built that a backward pass may be traced through.
        self.marks: Marks | None = None
        # A wrapper's call stands for the call of the module inside it.
        self.wrapped: Unit | None = None
        # This thread runs a submodule for another, which owns the round.
        self.is_helper = False
        # A dispatch mode stays on in this thread, so rounds need none of their own.
        self.is_watched = False
        # Rounds that a submodule has begun and the root has yet to finish.
        self.waiting: dict[Tree, Round] = {}


class Positions(threading.local):
    def __init__(self) -> None:
        self.here = Position()
