"""Lets a program train until the step asked for, and then tries a recipe on that step's call."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opscope.api.harms.harming import store_ranking, try_recipe
from opscope.api.running.ending import end_program, refuse_program
from opscope.api.running.optimisers import hearing_steps
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.inputs.calling import copied
from opscope.ops.arguments import outputs
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.precision.control.linears import find_layers
from opscope.precision.harm.replay import Call
from opscope.store.recording import Recording


class HarmSession:
    """It is also the subscriber of its own tracker."""

    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self.recording = Recording(folder, options.kind, options.max_bytes)
        self._roots, self._options = roots, options
        self._tracker = Tracker(roots, [self])
        self._cleanup = contextlib.ExitStack()
        self._step, self._has_run = 0, False
        self._call: Call | None = None
        self._refuse = partial(refuse_program, self.recording)

    def start(self) -> None:
        self._cleanup.callback(self._tracker.detach)
        self._tracker.attach()
        self._cleanup.enter_context(hearing_steps(self._before_optimiser, self._after_optimiser))

    def stop(self) -> None:
        """A program that never trains is tried now, on its first call."""
        self._finish()
        self.recording.close()

    def observe(self, round: Round) -> Observer | None:
        self._has_run = True
        # An evaluation may come first, and gives way to the first call that trains.
        is_settled = self._call is not None and (
            self._call.gradients or not torch.is_grad_enabled()
        )
        is_wanted = self._step >= self._options.at_step and not round.tree.prefix
        return _Capture(self._keep, self._refuse) if is_wanted and not is_settled else None

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        """The tracker's words about ops that go unobserved are for dumps."""

    def _keep(self, call: Call) -> None:
        self._call = call

    def _before_optimiser(self) -> None:
        if self._call is not None:
            self._finish()
            end_program(self.recording, 0)

    def _after_optimiser(self) -> None:
        # Any call that is kept by now belongs to a step that overflowed, and was skipped.
        self._call = None
        self._step, self._has_run = self._step + self._has_run, False

    def _finish(self) -> None:
        self._cleanup.close()
        call, self._call = self._call, None
        if self._roots.trees:
            self.recording.set_model(self._roots.describe())
            self.recording.set_unmatched(self._roots.unmatched())
        try:
            if call is not None:
                self._note_other_models()
                store_ranking(self.recording, call, try_recipe(call, self._options), self._options)
        except InputError as error:
            self._refuse(error)

    def _note_other_models(self) -> None:
        for tree in self._roots.trees:
            if tree.prefix and find_layers(tree.root.walk()):
                self.recording.notice(
                    f"only the first model is ranked; for another, give --root {tree.prefix}"
                )


class _Capture(Observer):
    """Keeps the root's arguments, and the gradients that later reach its outputs."""

    def __init__(self, keep: Callable[[Call], None], refuse: Callable[[Exception], None]) -> None:
        self._keep, self._refuse = keep, refuse
        self._call: Call | None = None

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.unit.parent is None and op.phase == "forward":
            device = op.round.device_of(op.unit).partition(":")[0]
            is_cast = torch.is_autocast_enabled(device)
            autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None
            self._call = Call(op.unit.module(), copied((args, kwargs)), autocast)

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        if op.unit.parent is None and op.phase == "forward" and self._call and error is None:
            self._keep(self._call)
            for index, (_, tensor) in enumerate(outputs(result).tensors):
                if tensor.requires_grad:
                    tensor.register_hook(partial(_note, self._call.gradients, index))

    def abort(self, error: Exception) -> None:
        self._refuse(error)


def _note(gradients: dict[int, torch.Tensor], index: int, gradient: torch.Tensor) -> None:
    gradients[index] = gradient.detach().clone()
