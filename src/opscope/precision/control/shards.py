"""A DTensor is rounded and measured shard by shard, as Transformer Engine's parallel layers do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opscope.torch_private.memory import local_shard


def map_shard(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not hasattr(tensor, "placements"):
        return change(shard_of(tensor))
    whole: Any = _summed(tensor)
    changed: Tensor = type(whole).from_local(
        change(shard_of(whole)),
        whole.device_mesh,
        whole.placements,
        shape=whole.shape,
        stride=whole.stride(),
    )
    return changed


def shard_of(tensor: Tensor) -> Tensor:
    tensor = _summed(tensor)
    while (inner := local_shard(tensor)) is not None:
        tensor = inner
    return tensor


def is_replicated(tensor: Tensor) -> bool:
    """Say whether other ranks have the same values, which must then be counted once."""
    return any(not place.is_shard() for place in getattr(tensor, "placements", ()))


def _summed(tensor: Any) -> Any:
    """A partial sum is not the tensor yet."""
    placements = getattr(tensor, "placements", ())
    if not any(place.is_partial() for place in placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(
        placements=[Replicate() if p.is_partial() else p for p in placements]
    )
