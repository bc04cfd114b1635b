"""Copies what an in-place kernel is about to overwrite, wherever that kernel might fail."""

import threading

import numpy as np
import torch
from torch import Tensor

from opscope.kernels.peaks import peak_of
from opscope.torch_private.dispatcher import unobserved
from opscope.values.nan.bounds import cannot_overflow
from opscope.values.nan.events import Event, Operand
from opscope.values.nan.ledger import Ledger

_SMALL_BYTES = 64 << 10
# For one kernel: a fused optimiser overwrites the whole model three times over.
_MAX_BYTES = 256 << 20
_ALIGNMENT = 64


class Backups(threading.local):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Reused, since faulting fresh pages in takes longer than the copy. Untouched ones are free.
        self._scratch = np.empty(_MAX_BYTES + _ALIGNMENT, np.uint8)

    def make(self, event: Event, written: list[Operand], is_tame: bool, lasting: bool) -> None:
        """Unless `lasting`, the copies hold until the next call."""
        # The ledger lags behind a device, so there a large tame kernel is taken on trust.
        is_large = sum(operand.values.nbytes for operand in written) > _SMALL_BYTES
        is_safe = is_tame and (
            is_large if lasting else cannot_overflow(event, written, self._ledger)
        )
        used = 0
        for operand in sorted(written, key=lambda operand: operand.values.nbytes):
            size = operand.values.nbytes
            if not operand.is_read:
                operand.is_lost = True
            elif used + size <= _MAX_BYTES and not is_safe:
                operand.values = self._copy(operand.values, None if lasting else used)
                used += size + -size % _ALIGNMENT
            else:
                operand.is_lost = True
                # After a safe kernel, any NaN that is read there was there before it.
                if not is_safe and operand.is_float and operand.reading is None:
                    known = self._ledger.finite_peak(operand)
                    operand.reading = peak_of(operand.values) if known is None else (known, 0)

    def _copy(self, tensor: Tensor, offset: int | None) -> Tensor:
        with unobserved():
            if offset is None or not tensor.is_cpu:
                return tensor.clone()
            room = torch.from_numpy(self._scratch[offset : offset + tensor.nbytes])
            return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
