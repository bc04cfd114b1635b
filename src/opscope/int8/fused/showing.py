"""Shows the inside of a native block to a dump, a diff or a profile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opscope.int8.fused.binding import Binding
from opscope.int8.fused.convention import Convention
from opscope.int8.fused.replaying import Replay, spare_arguments
from opscope.kernels.transformer import PROJECTIONS, ROLES, STEPS, Handout
from opscope.ops.handover import Handover
from opscope.ops.observer import TimedKernel
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.dispatcher import unobserved

# Names for the steps. They are never dispatched, so they need no code.
_library = torch.library.Library("opscope", "FRAGMENT")
_library.define("fused_linear(Tensor input) -> Tensor")
_library.define("fused_norm(Tensor input) -> Tensor")
_library.define("fused_attention(Tensor[] projections) -> Tensor")
_LINEAR = torch.ops.opscope.fused_linear.default
_NORM = torch.ops.opscope.fused_norm.default
_ATTENTION = torch.ops.opscope.fused_attention.default

_BYTES_PER_WEIGHT = {"int8": 1, "weight_only": 1, "bf16": 2, "fp32": 4}


def serve_observed(
    handover: Handover,
    block: nn.Module,
    binding: Binding,
    convention: Convention,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Return None if the block's modules have to run, because an observer changes their values."""
    if handover.steers:
        return None
    values, modules = (*args, *kwargs.values()), dict(block.named_modules())
    handout = Handout(handover.wants_values, handover.wants_times)
    with unobserved():
        spare = spare_arguments(convention, args, kwargs) if handout.wants_values else None
        result = binding.serve(convention, values, handout)
        with handover.guarded():
            if handout.wants_times:
                _show_times(handover, modules, binding, handout)
            if spare is None:
                handover.skip(modules[path] for path in convention.called if path in modules)
            else:
                _Showing(handover, modules, binding, handout, result).run(binding.block, *spare)
    return result


class _Showing(Replay):
    def __init__(
        self,
        handover: Handover,
        modules: dict[str, nn.Module],
        binding: Binding,
        handout: Handout,
        result: Any,
    ) -> None:
        super().__init__(binding.described, handout, result)
        self._handover, self._modules = handover, modules
        self._norms = {norm.path for norm in self.described.norms if norm is not None}
        self._projections = [role for role in PROJECTIONS if role in handout.outputs]
        self._awaited = set(self._projections)

    def call(self, path: str, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        operator = _LINEAR if path in self.roles else _NORM if path in self._norms else None

        def as_kernel(*args: Tensor, **kwargs: Tensor) -> Any:
            result = forward(*args, **kwargs)
            self._handover.kernel(operator, (*args, *kwargs.values()), result)
            return result

        run = forward if operator is None else as_kernel
        result = self._handover.call(self._modules.get(path), run, args, kwargs)
        if self._awaited == {self.roles.get(path)}:
            given = [self.laid_out(self.handout.outputs[role]) for role in self._projections]
            self._handover.kernel(
                _ATTENTION, (given,), self.laid_out(self.handout.inputs["output"])
            )
        self._awaited -= {self.roles.get(path)}
        return result


def _show_times(
    handover: Handover, modules: dict[str, nn.Module], binding: Binding, handout: Handout
) -> None:
    starts = handout.stamps["start_ns"][0].tolist()
    for _, column in sorted((start, column) for column, start in enumerate(starts) if start):
        path, kernel = _timed_step(binding, handout, column)
        while path not in modules:  # The linears of an nn.MultiheadAttention are no modules.
            path = path.rpartition(".")[0]
        handover.timed(modules[path], kernel)


def _timed_step(binding: Binding, handout: Handout, column: int) -> tuple[str, TimedKernel]:
    """Return the path of the module that the step belongs to, and its record."""
    described, native, step = binding.described, binding.native, STEPS[column]
    batch, tokens, keys = handout.sizes
    if column < len(ROLES):
        path, (_, inputs, outputs) = described.linears[ROLES[column]], native.linears[ROLES[column]]
        choice = getattr(binding.block.get_submodule(path), "choice", None)
        held_bytes = inputs * outputs * _BYTES_PER_WEIGHT[choice.precision if choice else "fp32"]
        operator, flops_per_token = _LINEAR, 2 * inputs * outputs
    elif step == "attention":
        heads, path = native.heads, described.attention_path
        inputs, outputs = (heads.queries + 2 * heads.keys) * heads.size, heads.queries * heads.size
        held_bytes = 4 * batch * (keys - tokens) * (inputs - outputs)
        operator, flops_per_token = _ATTENTION, 4 * keys * outputs
    else:
        path, inputs, outputs = getattr(described, step).path, native.width, native.width
        operator, flops_per_token, held_bytes = _NORM, native.width, 4 * native.width
    return path, TimedKernel(
        operator,
        (batch, tokens, inputs),
        (batch, tokens, outputs),
        batch * tokens * flops_per_token,
        4 * batch * tokens * (inputs + outputs) + held_bytes,
        handout.stamps[:, column].tolist(),
    )
