"""Staying out of torch.compile's way, and compiling a module as another was."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opscope.torch_private.modules import forward_of

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame

# None or False outside a compiled region; inside one, it is what compiles each new frame.
compiler_callback: Callable[[], object] = _eval_frame.get_eval_frame_callback


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Stop torch.compile from starting on a function, at no cost per call."""
    action = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if nor_callees else action.DEFAULT
    )
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


def run_while_compiling(function: Callable[[], None]) -> None:
    """Have torch.compile call a function as it traces, and keep it out of the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiler_of(module: nn.Module) -> Callable[[Any], Any] | None:
    """Return what compiled a module, with its backend and options, ready to compile another."""
    from torch._dynamo.eval_frame import _TorchDynamoContext

    state = vars(module)
    functions = state.get("_compiled_call_impl"), state.get("forward"), forward_of(type(module))
    cells = (
        cell for function in functions for cell in getattr(function, "__closure__", None) or ()
    )
    held = [state.get("dynamo_ctx")]
    for cell in cells:
        with contextlib.suppress(ValueError):  # An empty cell.
            held.append(cell.cell_contents)
    return next((found for found in held if isinstance(found, _TorchDynamoContext)), None)


def set_compiler(module: nn.Module, compiler: Callable[[Any], Any] | None) -> None:
    """Compile a module in place, or with None undo that, however it was done."""
    state = vars(module)
    if (original := getattr(state.get("forward"), "_torchdynamo_orig_callable", None)) is not None:
        function = getattr(original, "__func__", None)
        state["forward"] = function.__get__(module) if function else original

    # The compiler passes over torch's own modules, unless it reaches them from other code.
    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    state["_compiled_call_impl"] = compiler and compiler(call)


def compiling_each_afresh() -> contextlib.AbstractContextManager[Any]:
    """Compile each layer for its own constants, as it is when a whole model is compiled.

    Otherwise torch generalises a function that it meets again, and in the end runs it as it is.
    """
    from torch._dynamo import config

    limits: contextlib.AbstractContextManager[Any] = config.patch(
        recompile_limit=1 << 12,
        accumulated_recompile_limit=1 << 16,
        automatic_dynamic_shapes=False,
        specialize_float=True,
    )
    return limits


def is_capturing_graph() -> bool:
    """Say whether torch is tracing, exporting or capturing, and so computes no real values."""
    return (
        torch.compiler.is_compiling()
        or _C._get_tracing_state() is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
