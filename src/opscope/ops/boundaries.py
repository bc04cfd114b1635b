"""Decides where rounds begin: which one a forward call from outside the model belongs to."""

import inspect
from collections.abc import Sequence
from types import FrameType

from torch import Tensor

from opscope.ops.fanout import Fanout
from opscope.ops.observer import Subscriber
from opscope.ops.op import Args, Kwargs
from opscope.ops.position import Position
from opscope.ops.round import Round
from opscope.ops.source import caller_frames
from opscope.ops.tree import Tree
from opscope.ops.unit import Unit
from opscope.store.launch import current_launch
from opscope.torch_private.modules import forward_of


def round_of_call(
    here: Position,
    subscribers: Sequence[Subscriber],
    tree: Tree,
    unit: Unit,
    args: Args,
    kwargs: Kwargs,
) -> Round:
    round = here.waiting.pop(tree, None)
    frame = None if unit is tree.root else _bare_forward_frame(tree.root)
    if round is not None and (
        round.forward_frame not in (None, frame)
        # If the root is never called, a round has no end; new settings must make one.
        or (unit in round.entered_by and any(s.wants_new_round() for s in subscribers))
    ):
        round.close()
        round = None
    if round is None:
        round = Round(tree, current_launch().rank, _device_among(args, kwargs))
        observers = [o for s in subscribers if (o := s.observe(round)) is not None]
        round.observer = Fanout(observers) if len(observers) > 1 else next(iter(observers), None)

    if unit is tree.root:
        round.has_root = True
    else:
        round.entered_by.add(unit)
        round.forward_frame = frame
        here.waiting[tree] = round
    return round


def round_being_helped(here: Position, tree: Tree, unit: Unit) -> Round | None:
    """Return the round whose `forward` has handed this submodule to a thread of its own."""
    running = [round for round in list(tree.rounds.open.values()) if round.has_root]
    if unit is tree.root or len(running) != 1 or tree in here.waiting:
        return None
    # A call from one of the root's methods, such as `generate`, begins another request.
    root = tree.root.module()
    methods = (frame for frame in caller_frames() if frame.f_code.co_varnames[:1] == ("self",))
    return None if any(frame.f_locals.get("self") is root for frame in methods) else running[0]


def end_waiting_rounds(here: Position) -> None:
    while here.waiting:
        here.waiting.popitem()[1].close()


def _device_among(args: Args, kwargs: Kwargs) -> str:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return next((str(tensor.device) for tensor in tensors), "cpu")


def _bare_forward_frame(root: Unit) -> FrameType | None:
    """Return the frame of the root's `forward`, if that was called without `__call__`."""
    module = root.module()
    forward = None if module is None else inspect.unwrap(forward_of(type(module)))
    code = getattr(forward, "__code__", None)
    return next((frame for frame in caller_frames() if frame.f_code is code), None)
