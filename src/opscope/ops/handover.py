"""How native code that stands in for several modules shows them to whoever is watching."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from opscope.ops.dispatch import kernel_of, kernel_op
from opscope.ops.observer import TimedKernel
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.tracker import attached_trackers
from opscope.ops.unit import Unit
from opscope.torch_private.dispatcher import Operator


class Handover:
    """Serves one call of the module that holds the others, in the thread that makes it."""

    def __init__(self) -> None:
        # The tracker that was attached last sees a call first.
        pairs = ((tracker, tracker.position()) for tracker in list(attached_trackers))
        self._watchers = [(tracker, here, here.round) for tracker, here in pairs if here.round]
        observers = [round.observer for _, _, round in self._watchers if round.observer]
        self.steers = any(observer.steers for observer in observers)
        self.wants_values = any(observer.inner_values for observer in observers)
        self.wants_times = any(observer.inner_times for observer in observers)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A fault in the showing ends the recording of the round, and not the model."""
        try:
            yield
        except Exception as fault:
            for _, _, round in self._watchers:
                round.fail(fault)

    def call(
        self, module: nn.Module | None, run: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Return `run(*args, **kwargs)`, which is seen as a call of the module."""
        if module is not None:
            for tracker, _, _ in self._watchers:
                run = partial(tracker.call_as, module, run)
        return run(*args, **kwargs)

    def skip(self, modules: Iterable[nn.Module]) -> None:
        """Count an execution of each, as if it had been called."""
        for module in modules:
            for _, here, round in self._watchers:
                if (unit := round.tree.find(module)) is not None:
                    round.next_execution(unit)
                if here.op is not None:
                    here.op.ran_submodule = True

    def kernel(self, operator: Operator, args: Args, result: Any) -> None:
        """Show a kernel that has run, as part of the module that is being shown."""
        kernel = kernel_of(operator)
        for _, here, round in self._watchers:
            if here.op is not None and round.observer is not None and round.observer.kernels:
                op = kernel_op(here.op, kernel.name)
                round.observer.enter_kernel(op, kernel, args, {})
                round.observer.exit_kernel(op, kernel, result)

    def timed(self, module: nn.Module, kernel: TimedKernel) -> None:
        for _, here, round in self._watchers:
            if here.op and round.observer and (unit := round.tree.find(module)):
                round.observer.timed_kernel(_op_within(here.op, unit), kernel)


def _op_within(outer: Op, unit: Unit) -> Op:
    if unit is outer.unit or unit.parent is None:
        return outer
    return Op(outer.round, unit, outer.phase, 0, unit.executions, _op_within(outer, unit.parent))
