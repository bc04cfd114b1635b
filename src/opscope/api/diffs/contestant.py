"""One of the two live models of a comparison, with the way to run it."""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opscope.api.running.sample_loss import sample_loss
from opscope.errors import InputError
from opscope.inputs.calling import Inputs, as_arguments, spare_copy, state_kept
from opscope.ops.arguments import outputs
from opscope.ops.roots import Roots
from opscope.ops.tracker import Tracker
from opscope.store.recording import Recording
from opscope.store.run import RunFolder
from opscope.values.diff.rerun.swapping import Swapper
from opscope.values.dump import Dump
from opscope.values.settings import Settings


class Contestant:
    """`like` is the model that the inputs were made for."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs | Callable[[Any], object],
        backward: bool,
        like: nn.Module | None = None,
    ) -> None:
        self.model, self._backward, self._like = model, backward, like
        self._inputs = inputs if callable(inputs) else as_arguments(inputs)
        # From the last recording:
        self.error: Exception | None = None
        self.was_changed_by_observing = False

    def with_model(self, model: nn.Module) -> "Contestant":
        other = copy.copy(self)
        other.model = model
        return other

    def quantised_modules(self) -> dict[str, str]:
        """torch's quantised modules may take and return floats; only their class tells."""
        homes = {unit.path: type(unit.module()).__module__ for unit in Roots(self.model).units()}
        return {p: "int8" for p, home in homes.items() if re.match(r"torch\..*\.quantized\.", home)}

    def run(self) -> object:
        with torch.set_grad_enabled(self._backward):
            if callable(self._inputs):
                return self._inputs(self.model)
            # The model may write to its inputs, or fill their cache.
            arguments = spare_copy(self._inputs) or self._inputs
            swapper = Swapper()
            try:
                args, kwargs = swapper.swap(arguments, self._conversions(arguments))
                result = self.model(*args, **kwargs)
            finally:
                swapper.undo()
            if self._backward:
                sample_loss(result).backward()
            return result

    def record(self, folder: Path) -> RunFolder:
        roots = Roots(self.model)
        is_compiled = any(unit.compiled for unit in roots.units())
        settings = Settings(
            task="tensor",
            depth="module" if is_compiled else "kernel",
            backward=self._backward,
            borders_only=True,
        )
        recording = Recording(folder, "dump", sys.maxsize, is_quiet=True)
        dump = Dump(recording, roots, lambda: settings, is_live=False)
        tracker = Tracker(roots, [dump])
        self.error = result = None
        with state_kept(self.model):
            tracker.attach()
            try:
                dump.describe_model()
                result = self.run()
            except Exception as error:  # It is in the run too, with the op that raised it.
                self.error = error
            finally:
                tracker.detach()
                dump.close()
                recording.close()

        if self.error is None and not roots.trees[0].rounds.count:
            raise InputError("inputs: the function did not call the model that it was given")
        if is_compiled and self.error is None:
            with state_kept(self.model):
                self.was_changed_by_observing = not _are_equal(result, self.run())
        (rank,) = (store := RunFolder(folder)).ranks()
        if store.rank_record(rank)["status"] != "complete":
            raise InputError(
                f"{store.notices()[-1]}; TMPDIR chooses where a comparison is recorded"
            )
        return store

    def _conversions(self, arguments: object) -> Mapping[int, tuple[Tensor, Tensor]]:
        source, target = _first_parameter(self._like), _first_parameter(self.model)
        if source is None or target is None:
            return {}
        return {
            id(tensor): (tensor, tensor.to(device, dtype))
            for _, tensor in outputs(arguments).tensors
            for device in [target.device if tensor.device == source.device else tensor.device]
            for dtype in [target.dtype if tensor.dtype == source.dtype else tensor.dtype]
            if (device, dtype) != (tensor.device, tensor.dtype)
        }


def _first_parameter(model: nn.Module | None) -> Tensor | None:
    parameters = model.parameters() if model is not None else ()
    return next((p for p in parameters if p.is_floating_point() and p.dtype.itemsize > 1), None)


def _are_equal(first: object, second: object) -> bool:
    tensors = [[tensor for _, tensor in outputs(result).tensors] for result in (first, second)]
    return len(tensors[0]) == len(tensors[1]) and all(
        a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num())
        for a, b in zip(*tensors, strict=True)
    )
