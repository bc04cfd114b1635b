"""Something to differentiate, for a model that is run without labels."""

import math
from typing import Any

import torch

from opscope.errors import InputError
from opscope.ops.arguments import outputs


def sample_loss(result: Any) -> torch.Tensor:
    """Return the model's own loss, or else a fixed random weighting of its first output."""
    tensors: list[torch.Tensor] = [tensor for _, tensor in outputs(result).tensors]
    first = next((tensor for tensor in tensors if tensor.requires_grad), None)
    if first is None:
        raise InputError("--backward: no output of this model has a gradient; leave it out")
    if first.dim() == 0:
        return first
    # Drawn on the CPU, so that every device and dtype gets the same gradient. A plain sum would
    # give zero through a softmax or a norm.
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    return (first.float() * weights.to(first.device)).sum() / math.sqrt(first.numel())
