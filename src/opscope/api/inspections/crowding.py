"""Whether threads are worth timing on a machine whose cores other programs want too."""

import time

import torch

from opscope.tuning.clock import one_thread

_SECONDS = 0.1
# Threads with a core each are never this much slower than one.
_SLOWER = 1.5


def threads_are_crowded() -> bool:
    """A thread that spins at a barrier can keep the one that it waits for off their core.

    Each kernel then costs a slice of the scheduler's time, which says nothing about the model.
    """
    if torch.get_num_threads() == 1:
        return False
    together = _products_per_second()
    with one_thread():
        return _products_per_second() > _SLOWER * together


def _products_per_second() -> float:
    square = torch.ones(256, 256, dtype=torch.float32, device="cpu")
    square @ square
    start_s, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_s) < _SECONDS:
        square @ square
        count += 1
    return count / seconds
