"""Private APIs at the level of `__torch_function__`, and of autograd's engine."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional

from opscope.torch_private.autograd import BACKWARD_ENTRY

# What `F.grouped_mm` calls, and Hugging Face's experts with it.
GROUPED_MM: Any = torch._grouped_mm


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


class _Engine:
    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if args:  # As torch calls it.
            return self.inner.run_backward(*args, **kwargs)
        return getattr(*BACKWARD_ENTRY)(kwargs.pop("tensors"), **kwargs)


@contextlib.contextmanager
def engine_behind_entry() -> Iterator[None]:
    """Megatron's schedules call the engine itself. Send them through `BACKWARD_ENTRY` too."""
    holder: Any = torch.autograd.Variable
    ours = holder._execution_engine = _Engine(holder._execution_engine)
    try:
        yield
    finally:
        if holder._execution_engine is ours:
            holder._execution_engine = ours.inner


def _without_handing_over(function: Any) -> Callable[..., Any]:
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# torch's own hands itself to an active mode as one op, and so would hide its projections.
attention_seen_inside = _without_handing_over(functional.multi_head_attention_forward)
