"""One call of a model, forward and backward, that can be made again under any plans."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from opscope.errors import InputError
from opscope.inputs.calling import Arguments, copied, state_kept
from opscope.ops.arguments import outputs
from opscope.ops.observer import Observer
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.precision.control.eager import staying_eager
from opscope.precision.control.listening import Watch
from opscope.precision.control.site import Moment
from opscope.precision.control.steering import Plans, Steering
from opscope.precision.recipes import Recipe


@dataclass
class Call:
    model: nn.Module
    arguments: Arguments
    autocast: tuple[str, torch.dtype] | None = None
    # What a real backward pass brought to each output, by its index.
    gradients: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class Outcome:
    """Its errors are another outcome's distance from it, as a share of its own L2 norm."""

    output: Tensor
    gradients: dict[int, Tensor]  # By the parameter's id.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._gradient_norm) and not self.output.isnan().any()

    def errors_of(self, other: "Outcome") -> tuple[float, float]:
        finite = self.output.isfinite()  # Masked logits are -inf in both.
        ours, theirs = (outcome.output.float().where(finite, 0) for outcome in (self, other))
        output_error = _ratio(_norm([theirs - ours]), _norm([ours]))
        return output_error, self.gradient_error_of(other, self.gradients)

    def gradient_error_of(self, other: "Outcome", parameters: Iterable[int]) -> float:
        """Count the errors of these parameters alone, against all the gradients together."""
        known = (key for key in parameters if key in self.gradients)
        gaps = (other.gradients.get(key, 0) - self.gradients[key] for key in known)
        return _ratio(_norm(gaps), self._gradient_norm)

    @cached_property
    def _gradient_norm(self) -> float:
        return _norm(self.gradients.values())


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor.float())) for tensor in tensors))


def _ratio(error: float, size: float) -> float:
    return math.inf if math.isnan(error) else error / size if size else 0.0


class Replay:
    """It is also the subscriber of its own tracker."""

    def __init__(self, call: Call, recipe: Recipe, loss_of: Callable[[Any], Tensor]) -> None:
        self.roots = Roots(call.model)
        self.notices: dict[str, None] = {}
        self._call, self._recipe, self._loss_of = call, recipe, loss_of
        self._steering: Observer | None = None

    @torch.inference_mode(False)
    def run(self, plans: Plans, watch: Watch = lambda *_: None) -> Outcome:
        """Every run starts from the same buffers and random numbers, and leaves them so."""
        call, moment = self._call, Moment(0, 0, 0, self._recipe, None)
        self._steering = Steering(plans, moment, watch, self.notices.setdefault)
        args, kwargs = copied(call.arguments)
        with self._tracked(), state_kept(call.model), torch.enable_grad():
            with torch.autocast(*call.autocast) if call.autocast else contextlib.nullcontext():
                result = call.model(*args, **kwargs)
            tensors = [tensor for _, tensor in outputs(result).tensors]
            # Logits that come with their loss get their gradient through it, and not twice.
            given = {i: g for i, g in call.gradients.items() if not g.dim()} or call.gradients
            if given:
                torch.autograd.backward([tensors[index] for index in given], [*given.values()])
            elif any(tensor.requires_grad for tensor in tensors):
                self._loss_of(result).backward()
            parameters = call.model.parameters()
            gradients = {id(p): p.grad.to_dense() for p in parameters if p.grad is not None}
        floats = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        if not floats:
            raise InputError("the model returns no float tensor, so no harm can be measured")
        return Outcome(next((tensor for tensor in floats if tensor.dim()), floats[0]), gradients)

    def observe(self, round: Round) -> Observer | None:
        return self._steering

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        """The tracker's words about ops that go unobserved are for dumps."""

    @contextlib.contextmanager
    def _tracked(self) -> Iterator[None]:
        tracker = Tracker(self.roots, [self])
        tracker.attach()
        try:
            with staying_eager():
                yield
        finally:
            tracker.detach()
