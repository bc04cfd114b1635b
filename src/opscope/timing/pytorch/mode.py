"""The dispatch mode that times kernels. For most of them, it runs no Python."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from opscope.kernels.tape import timing_dispatch
from opscope.ops.arguments import tensors_in
from opscope.ops.dispatch import Bystander, Kernel, KernelMode, kernel_of
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.position import Positions
from opscope.timing.pytorch.costs import named_inputs
from opscope.timing.pytorch.devices import OnDevice, accelerator_among
from opscope.torch_private.compiler import is_capturing_graph, never_compile
from opscope.torch_private.dispatcher import (
    Operator,
    push_mode_beneath,
    remove_mode,
    with_callers_autocast,
)

if TYPE_CHECKING:
    from opscope.timing.pytorch.profiler import Profiler


class TimingMode(KernelMode):
    def __init__(
        self,
        profiler: "Profiler",
        positions: Positions,
        notice: Callable[[str], None],
        find_holder: Callable[[], Op | None] | None = None,
        bystander: Bystander | None = None,
    ) -> None:
        super().__init__(positions, notice, find_holder, bystander)
        self._profiler = profiler
        dispatch = timing_dispatch(
            profiler.tape,
            positions,
            profiler.plain_kernels,
            TimingMode._holder_outside_modules,
            TimingMode._dispatch_in_python,
        )
        vars(self)["__torch_dispatch__"] = MethodType(dispatch, self)

    def turn_on(self) -> None:
        # Nearest to the kernels, so that no other mode's time, such as a dump's, counts as theirs.
        push_mode_beneath(self)

    def turn_off(self) -> None:
        remove_mode(self)

    def _holder_outside_modules(self) -> Op | None:
        holder = self._find_holder() if self._find_holder else None
        return holder or self._profiler.outside.holder()

    def _dispatch_in_python(
        self, func: Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kernel, kwargs, profiler = kernel_of(func), kwargs or {}, self._profiler
        if kernel.decomposition is not None and self._can_decompose(types, args):
            return self._decompose(kernel, args, kwargs)
        run = kernel.run
        if kernel.autocast_keys:
            run = partial(with_callers_autocast, self._autocast_keys & kernel.autocast_keys, run)
        if kernel.ignored:
            return run(*args, **kwargs)

        is_plain = not (kernel.decomposition or kernel.autocast_keys or kernel.is_delicate)
        if is_plain and not profiler.uses_accelerator:
            profiler.plain_kernels[id(func)] = kernel, run
        holder = self._positions.here.op or self._holder_outside_modules()
        if holder is None:
            return run(*args, **kwargs)
        if kernel.is_delicate and ("linalg" in kernel.name or holder.round.trail):
            self._notice(
                f"torch may compute {kernel.name}, or its gradient, another way while kernels are "
                "timed, and its last bits may differ"
            )
        if profiler.uses_accelerator:
            return self._time_on_device(holder, kernel, run, args, kwargs)
        return profiler.tape.time(holder, kernel, run, args, kwargs)

    def _time_on_device(
        self, holder: Op, kernel: Kernel, run: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        tape, memory = self._profiler.tape, self._profiler.device_memory
        inputs = [tensor for _, tensor in named_inputs(kernel, args, kwargs)]
        device = accelerator_among([kwargs.get("device"), *inputs])
        if device is None:
            return tape.time(holder, kernel, run, args, kwargs)
        if is_capturing_graph() or tape.is_timing():
            return run(*args, **kwargs)
        memory.ignore(inputs)
        op = OnDevice(holder, device)

        def run_between_stamps(*args: Any, **kwargs: Any) -> Any:
            op.begin()
            result = run(*args, **kwargs)
            op.finish(memory, tensors_in(result))
            return result

        return tape.time(op, kernel, run_between_stamps, args, kwargs)


never_compile(TimingMode._holder_outside_modules, nor_callees=True)
never_compile(TimingMode._dispatch_in_python, nor_callees=True)
