"""Sees each kernel (ATen op) as the dispatcher runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.position import Positions
from opscope.torch_private.compiler import never_compile
from opscope.torch_private.dispatcher import (
    AUTOCAST_KEYS,
    ObservingMode,
    Operator,
    autocast_keys_passed,
    decomposition_of,
    direct_call,
    pop_mode,
    push_mode,
    schema_of,
    with_callers_autocast,
)

# Questions about a tensor and marks for the profiler; they compute nothing.
_IGNORED_NAMESPACES = ("prim", "profiler")
# Kernels that call matrix products, which autocast then casts. Others that do, such as cdist's,
# are reached through an op that has turned autocast off, and a mode is not told which is which.
_FUSED_MODULES = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_trilinear")
# torch picks their formulas by whether a mode is on; for the last two, only the gradient's.
_DELICATE = ("linalg_eig", "linalg_svd", "linalg_pinv", "linalg_lstsq", "prod", "cumprod")


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """What the dispatcher knows of one overload of an operator."""

    operator: Operator
    name: str  # aten.add
    overload: str  # aten.add.Tensor
    run: Callable[..., Any]
    decomposition: Any  # a function, or None
    autocast_keys: frozenset[Any]  # those that reach the ops that it calls
    is_delicate: bool
    ignored: bool
    argument_names: tuple[str, ...]
    writes: tuple[str, ...]  # the arguments that it changes in place
    is_view: bool
    allocates_only: bool  # its output holds whatever was in memory
    is_collective: bool  # its output is filled later, by another thread
    is_wait: bool  # for a collective


_kernels: dict[int, Kernel] = {}


def kernel_of(operator: Operator) -> Kernel:
    return _kernels.get(id(operator)) or _describe(operator)


def _describe(operator: Operator) -> Kernel:
    schema = schema_of(operator)
    namespace = operator.namespace
    short_name = schema.name.partition("::")[2] if schema else operator.name()
    arguments = schema.arguments if schema else ()
    aliases = [result.alias_info for result in schema.returns] if schema else []
    is_view = any(alias and not alias.is_write for alias in aliases)
    decomposition = decomposition_of(operator)
    may_call_others = not is_view and (
        decomposition is not None or namespace != "aten" or short_name in _FUSED_MODULES
    )
    kernel = _kernels[id(operator)] = Kernel(
        operator=operator,
        name=f"{namespace}.{short_name}",
        overload=str(operator),
        run=direct_call(operator),
        decomposition=decomposition,
        autocast_keys=autocast_keys_passed(operator) if may_call_others else frozenset(),
        is_delicate=short_name.lstrip("_").startswith(_DELICATE),
        ignored=namespace in _IGNORED_NAMESPACES,
        argument_names=tuple(a.name for a in arguments) or tuple(map(str, range(64))),
        writes=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        is_view=is_view,
        allocates_only=namespace == "aten" and "empty" in short_name.split("_"),
        is_collective="c10d" in namespace and "wait" not in short_name and "wrap" not in short_name,
        is_wait="c10d" in namespace and "wait" in short_name,
    )
    return kernel


class Bystander(Protocol):
    """Watches what belongs to no round: the loss, gradient clipping, the optimiser."""

    def enter_outside(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """A kernel is about to run. Unless the answer is None, `exit_outside` is given it."""

    def exit_outside(self, entered: Any, result: Any) -> None:
        """It has returned."""

    def enter_backward(self, roots: Sequence[Any]) -> None:
        """A backward pass is about to start from these tensors or edges."""

    def exit_backward(self) -> None:
        """It has ended without an error."""

    def abort(self, error: Exception) -> None:
        """One of the above has raised."""


def tell(bystander: Bystander, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as fault:
        bystander.abort(fault)
        return None


class KernelMode(ObservingMode):
    """Reports each kernel as part of the running module or, outside any, of `find_holder()`.

    What is left over goes to the bystander.
    """

    def __init__(
        self,
        positions: Positions,
        notice: Callable[[str], None],
        find_holder: Callable[[], Op | None] | None = None,
        bystander: Bystander | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._positions, self._notice, self._find_holder = positions, notice, find_holder
        self._bystander = bystander
        # Inside an op that autocast has handled, it is off.
        self._autocast_keys = AUTOCAST_KEYS

    def turn_on(self) -> None:
        push_mode(self)

    def turn_off(self) -> None:
        pop_mode()

    def __torch_dispatch__(
        self, func: Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kernel = _kernels.get(id(func)) or _describe(func)
        kwargs = kwargs or {}
        if kernel.decomposition is not None and self._can_decompose(types, args):
            return self._decompose(kernel, args, kwargs)

        run = kernel.run
        if kernel.autocast_keys:
            run = partial(with_callers_autocast, self._autocast_keys & kernel.autocast_keys, run)

        module = self._positions.here.op or (self._find_holder and self._find_holder())
        if not module and (bystander := self._bystander) and not kernel.ignored:
            entered = tell(bystander, bystander.enter_outside, kernel, args, kwargs)
            result = run(*args, **kwargs)
            if entered is not None:
                tell(bystander, bystander.exit_outside, entered, result)
            return result

        observer = module.round.observer if module else None
        if not module or observer is None or not observer.kernels or kernel.ignored:
            return run(*args, **kwargs)

        if kernel.is_delicate and (observer.backward or "linalg" in kernel.name):
            self._notice(
                f"torch may compute {kernel.name}, or its gradient, another way while kernels are "
                'watched, and its last bits may differ; depth "module" changes nothing'
            )
        op = kernel_op(module, kernel.name)
        try:
            observer.enter_kernel(op, kernel, args, kwargs)
        except Exception as fault:
            op.round.fail(fault)
            return run(*args, **kwargs)
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            op.round.report_exit(op, None, error)
            raise
        try:
            observer.exit_kernel(op, kernel, result)
        except Exception as fault:
            op.round.fail(fault)
        return result

    @staticmethod
    def _can_decompose(types: Sequence[type], args: Args) -> bool:
        return not types and not _any_nested(args)

    def _decompose(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Any:
        # Autograd normally turns `linear` into `t` and `addmm` before a mode sees it, but
        # inference_mode skips autograd. Doing it here gives kernels the same names under both.
        outer = self._autocast_keys
        self._autocast_keys = keys = outer & kernel.autocast_keys
        push_mode(self)
        try:
            return with_callers_autocast(keys, kernel.decomposition, *args, **kwargs)
        finally:
            pop_mode()
            self._autocast_keys = outer


never_compile(KernelMode.__torch_dispatch__, nor_callees=True)

MakeMode = Callable[
    [Positions, Callable[[str], None], Callable[[], Op | None] | None, Bystander | None], KernelMode
]


def kernel_op(module: Op, name: str) -> Op:
    round, unit, phase = module.round, module.unit, module.phase
    if unit.id is None:
        position = round.loose_kernels
        round.loose_kernels += 1
    else:
        position = module.kernels_run
        module.kernels_run += 1
    call = round.next_call(phase, (unit, name))
    return Op(round, unit, phase, call, module.execution, module, name, position)


def _any_nested(args: Args) -> bool:
    return any(isinstance(arg, Tensor) and (arg.is_nested or arg.is_mkldnn) for arg in args)
