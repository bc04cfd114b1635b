"""A program that prints this machine's peaks, as JSON, for the thread counts that it is given.

Each thread multiplies float32 matrices of its own, and then reads its share of a buffer that no
cache holds. BLAS must be held to one thread; it releases the interpreter's lock.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_SIDE, _TRIALS = 640, 8
_MIN_BUFFER_BYTES, _MAX_BUFFER_BYTES = 128 << 20, 1 << 30
# A thread that ran for less of its best trial than this had to share its core.
_QUIET_SHARE = 0.85


def measure(threads: int) -> dict[str, Any]:
    share_values = _buffer_bytes() // 4 // threads

    def multiplying() -> Callable[[], object]:
        left, right, out = np.ones((3, _SIDE, _SIDE), np.float32)
        return lambda: np.matmul(left, right, out=out)

    def reading() -> Callable[[], object]:
        first, second = np.ones((2, share_values // 2), np.float32)
        return lambda: np.dot(first, second)

    multiply_s, multiply_share = _best_trial(threads, multiplying)
    read_s, read_share = _best_trial(threads, reading)
    return {
        "flops_per_s": threads * 2 * _SIDE**3 / multiply_s,
        "bytes_per_s": threads * share_values * 4 / read_s,
        "was_busy": min(multiply_share, read_share) < _QUIET_SHARE,
        "time": time.time(),
    }


def _best_trial(threads: int, prepare: Callable[[], Callable[[], object]]) -> tuple[float, float]:
    """Return the shortest time in which all threads did their job, and their share of the CPU."""
    together = threading.Barrier(threads)

    def trials(_: int) -> list[tuple[float, float, float]]:
        job, times = prepare(), []  # Here, so that its memory is near this thread's core.
        for _ in range(_TRIALS):
            together.wait(timeout=20)
            start, cpu_start = time.perf_counter(), time.thread_time()
            job()
            times.append((start, time.perf_counter(), time.thread_time() - cpu_start))
        return times

    with ThreadPoolExecutor(threads) as pool:
        starts, ends, cpu = np.array(list(pool.map(trials, range(threads)))).transpose(2, 1, 0)
    seconds = ends.max(axis=1) - starts.min(axis=1)
    best = seconds.argmin()
    cores = min(threads, os.cpu_count() or 1)
    return float(seconds[best]), float(cpu[best].sum() / cores / seconds[best])


def _buffer_bytes() -> int:
    caches = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        try:
            size_kib = int((cache / "size").read_text().strip().removesuffix("K"))
            caches[(cache / "shared_cpu_list").read_text()] = size_kib << 10
        except (OSError, ValueError):
            continue
    return min(max(4 * sum(caches.values()), _MIN_BUFFER_BYTES), _MAX_BUFFER_BYTES)


if __name__ == "__main__":
    print(json.dumps({count: measure(int(count)) for count in sys.argv[1:]}))
