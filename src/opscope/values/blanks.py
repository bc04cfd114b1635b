"""Keeps track of memory that holds no values yet, so that its noise is not recorded as theirs."""

import weakref

from torch import Tensor, UntypedStorage

from opscope.kernels.strided import address_of
from opscope.ops.dispatch import Kernel

UNINITIALISED = "uninitialised"
IN_FLIGHT = "in flight"


class Blanks:
    def __init__(self) -> None:
        self.in_use = False
        # A buffer may be filled a slice at a time; it is blank until as many bytes as it has are.
        self._filled: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakKeyDictionary[UntypedStorage, str] = weakref.WeakKeyDictionary()

    def of_input(self, kernel: Kernel, key: str, tensor: Tensor) -> str | None:
        """Say why an input cannot be read, or return None if it can."""
        if not address_of(tensor):
            return None
        storage = tensor.untyped_storage()
        reason = self._storages.get(storage)
        if reason is None or kernel.allocates_only or (kernel.is_view and not kernel.is_wait):
            return reason
        # Any other kernel fills it, or uses what something that we cannot see has put there.
        fills = kernel.is_collective or key.partition(".")[0] in kernel.writes
        self._filled[storage] = self._filled.get(storage, 0) + tensor.nbytes
        if not fills or self._filled[storage] >= storage.nbytes():
            del self._storages[storage]
            self.in_use = len(self._storages) > 0
        return reason if kernel.is_wait or fills else None

    def of_output(self, kernel: Kernel, tensor: Tensor) -> str | None:
        if not address_of(tensor):
            return None
        storage = tensor.untyped_storage()
        if kernel.is_collective and not kernel.name.startswith("_c10d_functional"):
            return IN_FLIGHT  # Its end is no kernel, so we could not tell when to forget it.
        if kernel.allocates_only or kernel.is_collective:
            self.in_use = True
            self._storages[storage] = UNINITIALISED if kernel.allocates_only else IN_FLIGHT
        return None if kernel.writes and not kernel.is_collective else self._storages.get(storage)
