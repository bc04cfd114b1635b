"""Learns of any write to a tensor's memory, even one that bumps no version counter.

torch's copy-on-write mark is lifted by whatever asks for a writable pointer: `.data`, a fused
optimiser, an extension. With no second owner, lifting it copies nothing.
"""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from opscope.kernels.strided import address_of
from opscope.ops.patch import Function, Patch
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.memory import is_copy_on_write, make_copy_on_write


class Tripwire:
    """One arming of a storage, which all the tensors in it share."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.replaced = False
        self._storage = weakref.ref(storage)

    def is_intact(self, tensor: Tensor) -> bool:
        return not self.replaced and self._storage() is not None and is_copy_on_write(tensor)


_RESIZERS = [
    (torch.UntypedStorage, "resize_"),
    *((Tensor, name) for name in ("resize_", "resize_as_", "set_")),
]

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
            _resize_patches.extend(Patch(*method, _disarming) for method in _RESIZERS)
        try:
            with unobserved():
                make_copy_on_write(tensor)
        except RuntimeError:  # An allocator that torch cannot share.
            return None
        wire = _wires[storage] = Tripwire(storage)
        return wire


def disarm_all() -> None:
    with _lock:
        for storage in list(_wires):
            _wires.pop(storage).replaced = True
            with contextlib.suppress(RuntimeError):  # Resized from C++, which is past mending.
                storage.data_ptr()
        while _resize_patches:
            _resize_patches.pop().remove()


def _disarming(resize: Function) -> Function:
    # torch leaves the mark on a storage that it resizes, and then fails at the next write.
    def disarm_and_resize(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for target in (*args, *kwargs.values()):
                is_plain = isinstance(target, Tensor) and address_of(target)
                storage = target.untyped_storage() if is_plain else target
                if isinstance(storage, torch.UntypedStorage) and storage in _wires:
                    storage.data_ptr()
        return resize(*args, **kwargs)

    return disarm_and_resize
