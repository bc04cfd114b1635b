"""Each op's time in its own dtype and in INT8, as the tuner measures it."""

import time
from collections.abc import Callable
from functools import partial

from torch import nn

from opscope.api.inspections.subject import Subject
from opscope.errors import InputError
from opscope.int8.building import build
from opscope.int8.calibration import Calibration
from opscope.int8.survey import survey
from opscope.messages import counted
from opscope.ops.choice import FP32, Choice
from opscope.ops.identity import path_name
from opscope.ops.tree import Tree
from opscope.precision.control.products import Unfused
from opscope.tuning.op_times import OpTimer
from opscope.tuning.probes import hooked
from opscope.tuning.space import DEFAULT
from opscope.tuning.workload import Workload

_SECONDS = 20


def int8_times(
    subject: Subject, notice: Callable[[str], None], tick: Callable[[float], None]
) -> dict[str, tuple[float, float]]:
    """Return, by path, the time on one thread before and after."""
    found, units = survey(subject.model), Tree(subject.model, "").units
    # An embedding is quantised for its size, not for speed.
    ops = {path: op for path, op in found.ops.items() if op.kind != "embedding"}
    for path, reason in list(found.skipped.items())[:1]:
        others = f", and {len(found.skipped) - 1} more lack one" if len(found.skipped) > 1 else ""
        notice(f'"{path_name(path)}" has no INT8 time, as {reason}{others}')
    if not ops:
        return {}

    ran: dict[str, None] = {}

    def run(_: nn.Module) -> None:
        with Unfused(), hooked(ops, lambda path, *_: ran.setdefault(path)):
            subject.run()

    timer, times = OpTimer(subject.model, ops, Workload("", run)), {}
    end_s, late = time.monotonic() + _SECONDS, 0

    def build_in_time(module: nn.Module, choice: Choice) -> nn.Module:
        if time.monotonic() > end_s:
            raise TimeoutError
        # In a tuned model, convolutions hand each other their channels last.
        return build(module, choice, Calibration(channels_last=True))

    # The largest first, in case the time runs out. Ops that are alike are timed only once.
    for count, op in enumerate(sorted(map(ops.__getitem__, ran), key=lambda op: -op.parameters)):
        tick(count / len(ran))
        try:
            with subject.casting():
                pair = timer.times_ns(op, [FP32, DEFAULT], partial(build_in_time, op.module))
            times[units[id(op.module)].path] = pair[FP32], pair[DEFAULT]
        except TimeoutError:
            late += 1
        except InputError:
            notice("a layer whose weights are not finite has no INT8 time")
    if late:
        notice(f"the {counted(late, 'smallest op')} went without an INT8 time, after {_SECONDS} s")
    return times
