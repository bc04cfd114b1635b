"""Holds a running model to a guide, at the border of every module and in both directions."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opscope.ops.arguments import Keyed, module_inputs, outputs
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.torch_private import unobserved, version_of
from opscope.values.diff.align import full_name
from opscope.values.diff.guide import Guide
from opscope.values.diff.judge import working_precision
from opscope.values.diff.noise import Noise
from opscope.values.diff.pairs import Match
from opscope.values.diff.rows import StoredOp, StoredTensor
from opscope.values.diff.swapping import Swapper

_OnGradient = Callable[[Tensor], Tensor]


class Steering(Observer):
    """Serves one round."""

    steers = True

    def __init__(self, match: Match, guide: Guide, noise: Noise, swapper: Swapper) -> None:
        self._guide, self._noise, self._swapper = guide, noise, swapper
        self._working = working_precision(match)
        self.on_backward: Callable[[Steering], None] = lambda steering: None
        self._calls: defaultdict[tuple[str, str], deque[StoredOp]] = defaultdict(deque)
        self._backward: dict[StoredOp, StoredOp] = {}
        for op in match.reference.ops:
            if op.phase == "forward" and op.kernel is None:
                # A checkpoint's recomputation has to be given what the forward was.
                self._calls["forward", op.path].append(op)
                self._calls["recompute", op.path].append(op)
            elif op.forward is not None:
                self._backward.setdefault(op.forward, op)
        self._parameter_gradients = {
            full_name(row): row for row in match.reference.tensors if row.role == "parameter_grad"
        }

    def steer(self, op: Op, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        waiting = self._calls[op.phase, op.unit.path]
        stored = waiting.popleft() if waiting else None
        around = self._noise.precision
        self._noise.precision = None
        try:
            swaps = {}
            if stored is not None:
                swaps = self._meet(
                    op, stored, "input", module_inputs(op.unit, args, kwargs).tensors
                )
                args, kwargs = self._swapper.swap((args, kwargs), swaps)
            versions = [(old, new, version_of(new)) for old, new in swaps.values()]

            self._noise.precision = self._guide.noise_in(stored, op.unit.path, around)
            result = call(*args, **kwargs)
            self._noise.precision = None

            for old, new, version in versions:
                if version_of(new) != version:  # The caller expects its own tensor to have changed.
                    with unobserved(), contextlib.suppress(RuntimeError):
                        old.data.copy_(new)
            if stored is not None:
                result = self._swapper.swap(
                    result, self._meet(op, stored, "output", outputs(result).tensors)
                )
            return result
        finally:
            self._noise.precision = around

    def _meet(
        self, op: Op, stored: StoredOp, role: str, tensors: Keyed
    ) -> dict[int, tuple[Tensor, Tensor]]:
        rows = [row for row in stored.tensors if row.role == role]
        by_key = {row.argument or row.index: row for row in rows}
        backward = self._backward.get(stored) if torch.is_grad_enabled() else None
        # The gradient of an input leaves, and that of an output arrives.
        gradient_role = "output" if role == "input" else "input"
        gradient_rows = {
            r.index: r for r in (backward.tensors if backward else ()) if r.role == gradient_role
        }

        # One tensor in several slots must stay one: attention asks whether `query is key`.
        found: dict[int, tuple[Tensor, Tensor | None, list[StoredTensor]]] = {}
        for index, (key, tensor) in enumerate(tensors):
            row = by_key.get(key) or by_key.get(index)
            if row is None:
                continue
            forced = self._guide.meet(row, tensor, measures=op.phase == "forward")
            _, earlier, gradients = found.get(id(tensor), (None, None, []))
            gradients += [gradient_rows[row.index]] if row.index in gradient_rows else []
            found[id(tensor)] = tensor, forced if earlier is None else earlier, gradients

        swaps = {}
        for tensor, forced, gradients in found.values():
            if (
                tensor.requires_grad
                and torch.is_grad_enabled()
                and (gradients or forced is not None)
            ):
                on_gradient = partial(self._meet_gradient, gradients)
                if role == "output" and tensor.grad_fn is not None:
                    # A hook also hears the module's own uses of its output, as the dump does.
                    tensor.register_hook(on_gradient)
                    on_gradient = partial(self._meet_gradient, ())
                forced = _Replace.apply(tensor, [forced], on_gradient)
            if forced is not None:
                swaps[id(tensor)] = tensor, forced
        return swaps

    def _meet_gradient(self, rows: Sequence[StoredTensor], gradient: Tensor) -> Tensor:
        self.on_backward(self)
        if self._guide.sample is not None:
            self._noise.precision = self._working
        forced = [self._guide.meet(row, gradient) for row in rows if gradient is not None]
        return next((tensor for tensor in forced if tensor is not None), gradient)

    def meet_parameter_gradient(self, name: str, gradient: Tensor) -> None:
        if name in self._parameter_gradients:
            self._guide.meet(self._parameter_gradients[name], gradient)


class _Replace(torch.autograd.Function):
    """Gives a tensor other values, and keeps it in the graph."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, values: list[Tensor | None], on_gradient: _OnGradient
    ) -> Tensor:
        ctx.on_gradient = on_gradient
        ctx.set_materialize_grads(False)
        with unobserved():
            return tensor.clone() if values[0] is None else values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(gradient), None, None
