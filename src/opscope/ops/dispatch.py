"""Sees each kernel (ATen op) as the dispatcher runs it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.position import Positions
from opscope.torch_private import (
    ObservingMode,
    Operator,
    autocast_keys_passed,
    decomposition_of,
    direct_call,
    never_compile,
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


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """What the dispatcher knows of one overload of an operator."""

    operator: Operator
    name: str  # aten.add
    overload: str  # aten.add.Tensor
    run: Callable[..., Any]
    decomposition: Callable[..., Any] | None
    ignored: bool
    argument_names: tuple[str, ...]
    writes: tuple[str, ...]  # the arguments that it changes in place
    is_view: bool
    allocates_only: bool  # its output holds whatever was in memory
    is_collective: bool  # its output is filled later, by another thread
    is_wait: bool  # for a collective


_kernels: dict[int, Kernel] = {}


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
    keys = autocast_keys_passed(operator) if may_call_others else ()
    kernel = _kernels[id(operator)] = Kernel(
        operator=operator,
        name=f"{namespace}.{short_name}",
        overload=str(operator),
        run=_under_autocast(direct_call(operator), keys),
        decomposition=decomposition and _under_autocast(decomposition, keys),
        ignored=namespace in _IGNORED_NAMESPACES,
        argument_names=tuple(a.name for a in arguments) or tuple(map(str, range(64))),
        writes=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        is_view=is_view,
        allocates_only=namespace == "aten" and "empty" in short_name.split("_"),
        is_collective="c10d" in namespace and "wait" not in short_name and "wrap" not in short_name,
        is_wait="c10d" in namespace and "wait" in short_name,
    )
    return kernel


def _under_autocast(run: Callable[..., Any], keys: Sequence[Any]) -> Callable[..., Any]:
    return functools.partial(with_callers_autocast, keys, run) if keys else run


class KernelMode(ObservingMode):
    """Reports each kernel as part of the running module or, outside any, of `find_holder()`."""

    def __init__(
        self, positions: Positions, find_holder: Callable[[], Op | None] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._positions, self._find_holder = positions, find_holder

    def __torch_dispatch__(
        self, func: Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kernel = _kernels.get(id(func)) or _describe(func)
        kwargs = kwargs or {}
        if kernel.decomposition is not None and not types and not _any_nested(args):
            return self._decompose(kernel.decomposition, args, kwargs)

        module = self._positions.here.op or (self._find_holder and self._find_holder())
        observer = module.round.observer if module else None
        if not module or observer is None or not observer.kernels or kernel.ignored:
            return kernel.run(*args, **kwargs)

        op = _kernel_op(module, kernel)
        try:
            observer.enter_kernel(op, kernel, args, kwargs)
        except Exception as fault:
            op.round.fail(fault)
            return kernel.run(*args, **kwargs)
        try:
            result = kernel.run(*args, **kwargs)
        except BaseException as error:
            op.round.report_exit(op, None, error)
            raise
        try:
            observer.exit_kernel(op, kernel, result)
        except Exception as fault:
            op.round.fail(fault)
        return result

    def _decompose(self, decomposition: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        # Autograd normally turns `linear` into `t` and `addmm` before a mode sees it, but
        # inference_mode skips autograd. Doing it here gives kernels the same names under both.
        push_mode(self)
        try:
            return decomposition(*args, **kwargs)
        finally:
            pop_mode()


never_compile(KernelMode.__torch_dispatch__, nor_callees=True)


def _kernel_op(module: Op, kernel: Kernel) -> Op:
    round, unit, phase = module.round, module.unit, module.phase
    if unit.id is None:
        position = round.loose_kernels
        round.loose_kernels += 1
    else:
        position = module.kernels_run
        module.kernels_run += 1
    call = round.next_call(phase, (unit, kernel.name))
    return Op(round, unit, phase, call, module.execution, module, kernel.name, position)


def _any_nested(args: Args) -> bool:
    return any(isinstance(arg, Tensor) and (arg.is_nested or arg.is_mkldnn) for arg in args)
