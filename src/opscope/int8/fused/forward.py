"""The `forward` of a fused block: one native call where that is exact, else the block's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from opscope.int8.fused.binding import Binding
from opscope.int8.fused.description import Description, UnfusableError
from opscope.int8.fused.parts import may_narrow
from opscope.int8.fused.showing import serve_observed
from opscope.int8.fused.snapshot import Snapshot, idle_hooks, is_collecting
from opscope.kernels.transformer import UnfitError
from opscope.ops.handover import Handover
from opscope.ops.op import Args, Kwargs
from opscope.ops.tracker import attached_trackers
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.eager import runs_plainly


class State(NamedTuple):
    """It is replaced whole, so that another thread sees all of it or none."""

    snapshot: Snapshot
    binding: Binding | str  # or the reason why there is none
    idle_hooks: set[str]


class FusedForward:
    """It is set on the block itself, so the block keeps its class, its paths and its state."""

    def __init__(self, block: nn.Module, described: Description) -> None:
        self.block, self.described = block, described
        self._state: State | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._serve(args, kwargs) if not is_compiling() and runs_plainly() else None
        return self.__wrapped__(*args, **kwargs) if result is None else result

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The block's own; `inspect.signature` looks here too."""
        own: Callable[..., Any] = type(self.block).forward.__get__(self.block)
        return own

    @property
    def inner_formats(self) -> dict[str, str]:
        """What a diff is to allow each module's own code; see ops/quantised.py."""
        formats = {path: "fast-float32" for path, _ in self.block.named_modules()}
        if may_narrow(self.block, self.described):
            formats[self.described.attention_path] = "bfloat16"  # The next coarser than 12 bits.
        return formats

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.block, self.described)

    def state(self) -> State:
        state = self._state
        if state is None or not state.snapshot.holds():
            with unobserved():
                snapshot = Snapshot(self.block)
            try:
                hooks = idle_hooks(self.block)
                narrows = may_narrow(self.block, self.described)
                state = State(snapshot, Binding(self.block, self.described, narrows), hooks)
            except UnfusableError as reason:
                state = State(snapshot, str(reason), set())
            self._state = state
        return state

    def _serve(self, args: Args, kwargs: Kwargs) -> Any:
        snapshot, binding, hooks = self.state()
        if isinstance(binding, str) or (hooks and is_collecting(hooks)):
            return None
        values = *args, *kwargs.values()
        if torch.is_grad_enabled() and _needs_gradient((*values, *snapshot.parameters)):
            return None
        convention = binding.convention(args, kwargs)
        if isinstance(convention, str):
            return None
        try:
            if not attached_trackers:
                return binding.serve(convention, values)
            return serve_observed(Handover(), self.block, binding, convention, args, kwargs)
        except UnfitError:
            return None


def _needs_gradient(values: Args) -> bool:
    return any(
        value.requires_grad if isinstance(value, Tensor) else _needs_gradient(value)
        for value in values
        if isinstance(value, Tensor | tuple)
    )
