"""Keeps one of a program's calls of its model, to be made again once the program has ended."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from opscope.api.inspections.subject import Subject, call_on_copy
from opscope.errors import InputError
from opscope.inputs.calling import Arguments, copied
from opscope.ops.arguments import module_inputs, output_tensors
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.stages import continues_sequence

_SHARDING = ("torch.distributed.fsdp", "megatron", "deepspeed", "fairscale")


class Capture(Observer):
    """Watches a round. It holds the root's call, and any of its submodules from outside."""

    inner_values = False

    def __init__(self, best: "Capture | None", keep: Callable[["Capture"], None]) -> None:
        # Training beats evaluation, a real batch beats a dummy, and of equals the later wins.
        self.merit: tuple[bool, int] = (False, 0)
        self._least, self._keep = best.merit if best else self.merit, keep
        self._is_wanted: bool | None = None
        self._calls: list[tuple[nn.Module, Arguments]] = []
        self._problem: str | None = None
        self._trains = False

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.parent is not None or op.phase != "forward":
            return
        if self._is_wanted is None:
            self._begin(op, args, kwargs)
        if self._is_wanted and _is_part_of_call(op):
            try:
                self._calls.append((op.unit.module(), copied((args, kwargs))))
            except InputError:
                self._problem = "its arguments cannot be copied"

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        if op.parent is None and self._is_wanted and _is_part_of_call(op) and error is None:
            self._keep(self)
            for _, tensor in output_tensors(result):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._note_backward)

    def subject(self) -> Subject:
        """Raise an InputError that says why, if the call cannot be repeated."""
        if problem := self._problem or _sharding_of(self.model):
            raise InputError(problem)
        if self.model.training != self._was_training:
            self.model.train(self._was_training)

        def call() -> Any:
            return [call_on_copy(module, arguments) for module, arguments in self._calls][-1]

        return Subject(self.model, call, self._autocast, self._trains)

    def _begin(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        size = sum(tensor.numel() for _, tensor in module_inputs(op.unit, args, kwargs).tensors)
        self.merit = torch.is_grad_enabled(), size
        is_decode = self._least[1] > 0 and continues_sequence(op.unit, args, kwargs)
        self._is_wanted = self.merit >= self._least and not is_decode
        self.model: nn.Module = op.round.tree.root.module()
        self._was_training = self.model.training
        device = op.round.device_of(op.unit).partition(":")[0]
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self._autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None

    def _note_backward(self, _: torch.Tensor) -> None:
        self._trains = True


def _is_part_of_call(op: Op) -> bool:
    """Unless a bare `forward` is running, a submodule that comes again is the program's loop."""
    return op.call == 0 or op.round.forward_frame is not None


def _sharding_of(model: nn.Module) -> str | None:
    is_sharded = any(hasattr(parameter, "placements") for parameter in model.parameters()) or any(
        type(module).__module__.startswith(_SHARDING)
        or isinstance(module, nn.SyncBatchNorm)
        or hasattr(module, "_flat_param")
        for module in model.modules()
    )
    return "it needs the other ranks" if is_sharded else None
