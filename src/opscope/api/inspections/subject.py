"""The one call that an inspection describes, which can be made again and again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from opscope.errors import InputError
from opscope.inputs.calling import Arguments, copied, state_kept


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
    try:
        args, kwargs = copied(arguments)
    except InputError:
        args = tuple(map(_copy_or_itself, arguments[0]))
        kwargs = {name: _copy_or_itself(value) for name, value in arguments[1].items()}
    return module(*args, **kwargs)


def _copy_or_itself(value: Any) -> Any:
    with contextlib.suppress(InputError):
        (value,), _ = copied(((value,), {}))
    return value
