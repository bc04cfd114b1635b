"""Numbers the calls of each kernel, a whole tape at a time."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class CallCounter:
    """Counts within one phase of one round, which may be spread over several tapes."""

    def __init__(self) -> None:
        self.total = 0
        self._keys = self._counts = np.zeros(0, np.int64)

    def number(self, keys: Integers) -> Integers:
        """Say for each key how often it has come before."""
        known = len(self._keys)
        all_keys = np.concatenate([self._keys, keys])
        weights = np.concatenate([self._counts, np.ones(len(keys), np.int64)])
        order = np.argsort(all_keys, kind="stable")
        in_order, weights = all_keys[order], weights[order]
        is_first = np.concatenate([[True], in_order[1:] != in_order[:-1]])
        before = np.cumsum(weights) - weights
        calls = np.empty_like(all_keys)
        calls[order] = before - np.maximum.accumulate(before * is_first)

        firsts = np.flatnonzero(is_first)
        self._keys, self._counts = in_order[firsts], np.add.reduceat(weights, firsts)
        self.total += len(keys)
        return calls[known:]
