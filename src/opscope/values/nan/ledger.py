"""What is known of the memory that kernels have written, for as long as it lives."""

import weakref
from dataclasses import dataclass
from typing import Literal

from torch import UntypedStorage

from opscope.values.nan.events import Event, Operand

LeadKind = Literal[
    "blank",  # `empty` memory that no kernel has filled
    "received",  # filled by a collective
    "constant",  # a number that the program spelled out, as a tensor
    "written",  # such a number, put into a tensor
    "found",  # there before any model or loss touched it
    "early",  # computed before the first round
    "quiet",  # a computed infinity that a softmax or an exp may yet absorb
    "backward",  # computed by a gradient's formula, which may yet mask it
    "formula",  # computed inside torch's `kl_divergence`, which masks its 0 * inf afterwards
    "ignored",  # made by an op that the user says is harmless
    "scaled",  # a scaled gradient's overflow
]


@dataclass(eq=False, slots=True)
class Lead:
    """Why some memory may hold NaN or Inf without an alarm so far. Its results inherit it."""

    kind: LeadKind
    event: Event | None = None
    is_mask: bool = False
    owner: tuple[str, str] | None = None


class Ledger:
    def __init__(self) -> None:
        self._peaks: weakref.WeakKeyDictionary[UntypedStorage, float] = weakref.WeakKeyDictionary()
        self._leads: weakref.WeakKeyDictionary[UntypedStorage, Lead] = weakref.WeakKeyDictionary()

    def peak(self, operand: Operand) -> float | None:
        """Return a bound on the finite values, if a kernel was seen to write them."""
        return None if operand.storage is None else self._peaks.get(operand.storage)

    def finite_peak(self, operand: Operand) -> float | None:
        return None if self.lead(operand) else self.peak(operand)

    def lead(self, operand: Operand) -> Lead | None:
        return None if operand.storage is None else self._leads.get(operand.storage)

    def leads(self) -> list[Lead]:
        return list(self._leads.values())

    def note_written(self, operand: Operand, lead: Lead | None) -> None:
        storage = operand.storage
        if storage is None:
            return
        if operand.values.nbytes >= storage.nbytes():
            self._peaks[storage] = operand.peak[0]
            self._leads.pop(storage, None)
        elif storage in self._peaks:
            self._peaks[storage] = max(self._peaks[storage], operand.peak[0])
        # A buffer that is filled a slice at a time may have noise left in the rest.
        if lead is not None and getattr(self._leads.get(storage), "kind", None) != "blank":
            self._leads[storage] = lead

    def note_unread(self, operand: Operand, lead: Lead) -> None:
        if operand.storage is not None:
            self._peaks.pop(operand.storage, None)
            self._leads[operand.storage] = lead
