"""The one call that an inspection describes, which can be made again and again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from opscope.errors import InputError
from opscope.inputs.calling import Arguments, state_kept
from opscope.precision.harm.replay import copied


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    call: Callable[[], Any]
    autocast: tuple[str, torch.dtype] | None = None
    # Whether a backward pass follows it.
    trains: bool = False
    # Whether the user calls it through torch.compile, which `call` does not.
    is_compiled: bool = False

    def run(self, then: Callable[[Any], object] | None = None) -> Any:
        """Every run starts from the same buffers and random numbers, and leaves them so.

        Gradients are on only if there is something to do with the result.
        """
        with state_kept(self.model), torch.set_grad_enabled(then is not None):
            with self.casting():
                result = self.call()
            return result if then is None else then(result)

    @contextlib.contextmanager
    def casting(self) -> Iterator[None]:
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            yield


def call_on_copy(module: nn.Module, arguments: Arguments) -> Any:
    """A model may write to its inputs, or fill their cache."""
    with contextlib.suppress(InputError):
        arguments = copied(arguments)
    return module(*arguments[0], **arguments[1])
