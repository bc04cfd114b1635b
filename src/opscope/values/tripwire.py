"""Learns of any write to a tensor's memory, even one that bumps no version counter.

torch's copy-on-write mark is lifted by whatever asks for a writable pointer: `.data`, a fused
optimiser, an extension. With no second owner, lifting it copies nothing.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from opscope.ops.patch import Function, Patch
from opscope.torch_private import is_copy_on_write, make_copy_on_write, unobserved


class Tripwire:
    """One arming of a storage, which all the tensors in it share."""

    def __init__(self) -> None:
        self.replaced = False

    def is_intact(self, tensor: Tensor) -> bool:
        return not self.replaced and is_copy_on_write(tensor)


_wires: weakref.WeakKeyDictionary[torch.UntypedStorage, Tripwire] = weakref.WeakKeyDictionary()
_resize_patches: list[Patch] = []
_lock = threading.Lock()


def arm(tensor: Tensor) -> Tripwire | None:
    """Return a tripwire on a CPU tensor, or None where one would be unsafe or blind."""
    storage = tensor.untyped_storage()
    # Memory that cannot be resized is mapped from a file, or has a NumPy view that writes to it
    # unseen. Sharded training resizes its parameters' memory from C++; see `_disarming`.
    sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
    if sharded or not storage.resizable() or storage.is_shared():
        return None
    with _lock:
        wire = _wires.get(storage)
        if is_copy_on_write(tensor):
            return wire
        if wire is not None:
            wire.replaced = True
        if not _resize_patches:
            owners = (torch.UntypedStorage, Tensor)
            _resize_patches.extend(Patch(owner, "resize_", _disarming) for owner in owners)
        try:
            with unobserved():
                make_copy_on_write(tensor)
        except RuntimeError:  # An allocator that torch cannot share.
            return None
        wire = _wires[storage] = Tripwire()
        return wire


def disarm_all() -> None:
    with _lock:
        for storage in list(_wires):
            storage.data_ptr()
            _wires.pop(storage).replaced = True
        while _resize_patches:
            _resize_patches.pop().remove()


def _disarming(resize: Function) -> Function:
    # torch leaves the mark on a storage that it resizes, and then fails at the next write.
    def disarm_and_resize(target: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            is_plain = isinstance(target, Tensor) and target.layout == torch.strided
            storage = target.untyped_storage() if is_plain else target
            if isinstance(storage, torch.UntypedStorage) and storage in _wires:
                storage.data_ptr()
        return resize(target, *args, **kwargs)

    return disarm_and_resize
