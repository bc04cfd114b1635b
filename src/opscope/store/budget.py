"""The cap on how much one process may write."""

import threading

from opscope.messages import size_text

DEFAULT_MAX_BYTES = 20 * 10**9


class BudgetExceededError(Exception):
    pass


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._spent_bytes = 0
        self._lock = threading.Lock()

    @property
    def left_bytes(self) -> int:
        return self._max_bytes - self._spent_bytes

    def spend(self, size_bytes: int) -> None:
        """Call this before writing, so that the cap is never passed."""
        with self._lock:
            if self._spent_bytes + size_bytes > self._max_bytes:
                raise BudgetExceededError(
                    f"the run reached its size cap of {size_text(self._max_bytes)}; "
                    "raise --max-size (max_bytes= in Python) or record fewer ops"
                )
            self._spent_bytes += size_bytes
