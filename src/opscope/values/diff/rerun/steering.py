"""Holds a running model to a guide, at the border of every module and in both directions."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.ops.arguments import Keyed, module_inputs, outputs
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.unit import Unit
from opscope.torch_private.memory import version_of
from opscope.values.diff.judge import working_precision
from opscope.values.diff.pairs import Match
from opscope.values.diff.rerun.guide import Guide
from opscope.values.diff.rerun.noise import Noise
from opscope.values.diff.rerun.swapping import Swapper, Swaps, overwrite
from opscope.values.diff.rows import StoredOp
from opscope.values.ownership import parameters_of


class Steering(Observer):
    """Serves one round."""

    steers = True

    def __init__(self, match: Match, guide: Guide, noise: Noise, swapper: Swapper) -> None:
        self._guide, self._noise, self._swapper = guide, noise, swapper
        self._working = working_precision(match)
        self._calls: defaultdict[tuple[str, str], deque[StoredOp]] = defaultdict(deque)
        self._backward: dict[tuple[str, int], StoredOp] = {}
        for op in (op for op in match.reference.ops if op.kernel is None):
            if op.phase == "forward":
                # A checkpoint's recomputation has to be given what the forward was.
                self._calls["forward", op.path].append(op)
                self._calls["recompute", op.path].append(op)
            elif op.phase == "backward":
                self._backward[op.path, op.call] = op
        self.backward = bool(self._backward)
        self._recorded = {path for path, _ in self._backward}

    def steer(self, op: Op, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        waiting = self._calls[op.phase, op.unit.path]
        stored = waiting.popleft() if waiting else None
        around = self._noise.precision
        try:
            swaps = self._meet(op, stored, "input", module_inputs(op.unit, args, kwargs).tensors)
            args, kwargs = self._swapper.swap((args, kwargs), swaps)
            versions = [(old, new, version_of(new)) for old, new in swaps.values()]

            self._noise.precision = self._guide.noise_in(stored, op.unit.path, around)
            result = call(*args, **kwargs)

            for old, new, version in versions:
                if version_of(new) != version:  # The caller expects its own tensor to have changed.
                    overwrite(old, new)
            swaps = self._meet(op, stored, "output", outputs(result).tensors)
            return self._swapper.swap(result, swaps)
        finally:
            self._noise.precision = around

    def _meet(self, op: Op, stored: StoredOp | None, role: str, tensors: Keyed) -> Swaps:
        rows = (row for row in (stored.tensors if stored else ()) if row.role == role)
        by_key = {row.argument or row.index: row for row in rows}
        # By id, since one tensor in several slots must stay one: attention asks if `query is key`.
        swaps: dict[int, tuple[Tensor, Tensor]] = {}
        for index, (key, tensor) in enumerate(tensors):
            row = by_key.get(key) or by_key.get(index)
            forced = self._guide.meet(row, tensor, op.phase == "forward") if row else None
            if forced is None:
                continue
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                swaps.setdefault(id(tensor), (tensor, forced))
            elif tensor.grad_fn is not None and not self._noise.is_weight(tensor):
                # Another tensor would be another node, and gradients would gather elsewhere.
                overwrite(tensor, forced)
        return swaps

    def parameters_to_follow(self, unit: Unit) -> Sequence[tuple[str, Tensor]] | None:
        def is_recorded(unit: Unit) -> bool:
            return unit.path in self._recorded

        return parameters_of(unit, is_recorded) if is_recorded(unit) else None

    def gradient(self, op: Op, role: str, index: int, key: str, gradient: Tensor) -> None:
        if self._guide.sample is not None:
            self._noise.precision = self._working
        stored = self._backward.get((op.unit.path, op.call))
        for row in stored.tensors if stored else ():
            if row.role == role and (row.name == key if row.name else row.index == index):
                forced = self._guide.meet(row, gradient)
                if forced is not None and row.name is None:
                    if self._guide.is_from_caller(row):
                        self._swapper.keep_values(gradient)
                    overwrite(gradient, forced)

    def abort(self, error: Exception) -> None:
        raise error
