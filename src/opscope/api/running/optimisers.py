"""Hears a program's optimiser steps, those that a gradient scaler skips among them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opscope.ops.patch import Function, Patch


@contextlib.contextmanager
def hearing_steps(before: Callable[[], None] | None, after: Callable[[], None]) -> Iterator[None]:
    """A skipped step has an `after` and no `before`. One that is taken may have several of each."""

    def begin(optimiser: Any, *_: Any) -> None:
        # A fused optimiser is called in any case, and told to skip.
        if before is not None and not getattr(optimiser, "found_inf", False):
            before()

    def with_after(step: Function) -> Function:
        def scaled_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            after()
            return result

        return scaled_step

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_pre_hook(begin))
        hooks.enter_context(register_optimizer_step_post_hook(lambda *_: after()))
        hooks.callback(Patch(GradScaler, "step", with_after).remove)
        yield
