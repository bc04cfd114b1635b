"""Autograd's nodes, and the way into a backward pass."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

Node = Any
# Where `Tensor.backward`, `autograd.backward` and `autograd.grad` all end up.
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Node | None] = _C._current_autograd_node


def is_end_of_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this through the model once it has all that backward needs."""
    return type(error).__name__ == "_StopRecomputationError"


def node_number(node: Node) -> int:
    number: int = node._sequence_nr()
    return number
