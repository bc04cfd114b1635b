"""Dispatch modes, and what the dispatcher knows of an operator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

Operator = Any  # an OpOverload, or a higher-order operator
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class ObservingMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own guard costs microseconds an op; subclasses use `never_compile` instead.
        return False


# `with mode:` also saves and restores process-wide flags, which several threads would corrupt.
push_mode: Callable[[ObservingMode], None] = _C._push_on_torch_dispatch_stack


def pop_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def push_mode_beneath(mode: ObservingMode) -> None:
    """Put a mode at the bottom of this thread's stack, where it is the last to see each op."""
    modes = [pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    for other in (mode, *reversed(modes)):
        push_mode(other)


def remove_mode(mode: ObservingMode) -> None:
    """Take a mode off this thread's stack, wherever in it that is, if it is there at all."""
    modes = [pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    for other in reversed(modes):
        if other is not mode:
            push_mode(other)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run our own torch ops where no dispatch mode, autocast, vmap or autograd sees them."""
    modes = [pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        with (
            _C.DisableTorchFunction(),
            _C._DisableAutocast(),
            _C._DisableFuncTorch(),
            torch.no_grad(),
        ):
            yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


# Within it, asking a tensor for its shape runs no `__torch_function__`.
plain_tensor_methods: Callable[[], contextlib.AbstractContextManager[Any]] = _C.DisableTorchFunction


def operator_family(operator: Operator) -> Any:
    """Return `aten.add` for `aten.add.Tensor`."""
    return getattr(operator, "_overloadpacket", operator)


def schema_of(operator: Operator) -> Any | None:
    """Return an operator's FunctionSchema; higher-order operators have none."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def out_arguments(operator: Operator) -> list[str]:
    schema = schema_of(operator)
    return [argument.name for argument in schema.arguments if argument.is_out] if schema else []


def operator_named(overload: str) -> Operator | None:
    """Look up a name such as `aten.add.Tensor`."""
    found: Any = torch.ops
    for part in overload.split("."):
        found = None if part.startswith("__") and found is torch.ops else getattr(found, part, None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def direct_call(operator: Operator) -> Callable[..., Any]:
    call: Callable[..., Any] = operator._op if schema_of(operator) else operator
    return call


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """Return the C++ code that spells an operator in others, if that is all that it has."""
    if not schema_of(operator) or not _C._dispatch_has_kernel(operator.name()):
        return None
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    if not has_kernel(name, _COMPOSITE) or has_kernel(name, "CPU") or has_kernel(name, "CUDA"):
        return None
    return lambda *args, **kwargs: operator._op_dk(_COMPOSITE, *args, **kwargs)


AUTOCAST_KEYS = frozenset({_C.DispatchKey.AutocastCPU, _C.DispatchKey.AutocastCUDA})


def autocast_keys_passed(operator: Operator) -> frozenset[Any]:
    """Return the kinds of autocast that leave an operator alone, and so reach the ops it calls."""
    if not schema_of(operator) or not _C._dispatch_has_kernel(operator.name()):
        return AUTOCAST_KEYS
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return frozenset(key for key in AUTOCAST_KEYS if not has_kernel(operator.name(), key))


def with_callers_autocast(
    keys: frozenset[Any], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """torch turns autocast off inside a dispatch mode. Turn it back on, if the caller had it on."""
    active = []
    if keys:
        # It raises if the mode was called from Python, as for `torch.cond`; nothing is off then.
        with contextlib.suppress(RuntimeError), _C._RestorePythonTLSSnapshot():
            active = [key for key in keys if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    if not active:
        return run(*args, **kwargs)
    with contextlib.ExitStack() as guards:
        for key in active:
            guards.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        return run(*args, **kwargs)
