"""Follows autograd in and out of its backward passes."""

import threading
from collections.abc import Callable
from typing import Any

from opscope.ops.backward import BackwardPass
from opscope.ops.boundaries import end_waiting_rounds
from opscope.ops.dispatch import Bystander, MakeMode, tell
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.patch import Function
from opscope.ops.position import Positions
from opscope.ops.trails import Trails
from opscope.torch_private.autograd import running_node
from opscope.torch_private.compiler import is_capturing_graph, never_compile


class Passes:
    def __init__(
        self, positions: Positions, notice: Callable[[str], None], make_mode: MakeMode
    ) -> None:
        self._make_mode = make_mode
        self.trails = Trails()
        self.bystander: Bystander | None = None
        self._positions, self._notice = positions, notice
        self._by_caller: dict[int, BackwardPass] = {}

    def current(self) -> BackwardPass | None:
        # An accelerator's nodes run on autograd's threads, not on the caller's.
        own = self._by_caller.get(threading.get_ident())
        return own or next(reversed(list(self._by_caller.values())), None)

    def holder_of_kernel(self) -> Op | None:
        running = self.current() if self._by_caller else None
        return running.holder_of_kernel() if running else None

    def wrap(self, inner: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            # A gradient that a module takes for its own ends is part of its forward.
            if self._positions.here.round is not None or is_capturing_graph():
                return inner(*args, **kwargs)
            if running_node() is None:
                return self._run_and_tell(inner, args, kwargs)
            running = self.current()
            if running is None:
                return inner(*args, **kwargs)
            running.enter_nested()
            try:
                return inner(*args, **kwargs)
            finally:
                running.nested.pop()

        never_compile(run_backward, nor_callees=False)
        return run_backward

    def _run_and_tell(self, inner: Function, args: Args, kwargs: Kwargs) -> Any:
        bystander = self.bystander
        if bystander is None:
            return self._run(inner, args, kwargs)
        tell(bystander, bystander.enter_backward, args[0] if args else ())
        result = self._run(inner, args, kwargs)
        tell(bystander, bystander.exit_backward)
        return result

    def _run(self, inner: Function, args: Args, kwargs: Kwargs) -> Any:
        builds_graph = args[3] if len(args) > 3 else kwargs.get("create_graph", False)
        running = BackwardPass(self.trails.nearest_first(), builds_graph)
        self._by_caller[threading.get_ident()] = running
        mode = None
        if running.watches_kernels and not self._positions.here.is_watched:
            holder = running.holder_of_kernel
            mode = self._make_mode(self._positions, self._notice, holder, self.bystander)
            mode.turn_on()
        try:
            return inner(*args, **kwargs)
        finally:
            if mode is not None:
                mode.turn_off()
            running.finish()
            del self._by_caller[threading.get_ident()]
            for round in running.touched:
                round.commit()
            # A training step is over, even if only submodules were called in it.
            end_waiting_rounds(self._positions.here)


never_compile(Passes._run, nor_callees=True)
never_compile(Passes._run_and_tell, nor_callees=True)
