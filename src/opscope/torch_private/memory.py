"""A tensor's storage, and what lies behind its wrappers."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

# `data_ptr` counts as a write. Where it is all that torch has, parameters are just read again.
read_only_address: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr
)
is_copy_on_write: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def make_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark the storage until its next write. The clone dies at once, so nothing is ever copied."""
    torch._lazy_clone(tensor)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that a tensor shares with its views, or 0 if it has no storage."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else 0


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def without_functorch(tensor: torch.Tensor) -> torch.Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def has_no_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's part of a DTensor, or the result behind a collective's placeholder."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        waited: torch.Tensor = tensor.wait()  # type: ignore[attr-defined]
        return waited
    return getattr(tensor, "_local_tensor", None)
