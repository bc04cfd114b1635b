"""One instance's side of a benchmark. It hears on stdin and answers on stdout, in lines of JSON."""

import contextlib
import ctypes
import gc
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opscope.errors import InputError


@dataclass(frozen=True)
class Pace:
    warm_up: int  # calls
    seconds: float
    iterations: int | None  # calls, in place of `seconds`


@dataclass(frozen=True)
class Work:
    calls: Sequence[Callable[[], object]]
    rows: Sequence[int]  # in each call
    description: str


def serve(load: Callable[[dict[str, Any], int], Work]) -> None:
    """`load` takes the settings that the fleet was given, and the number of threads."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    order = json.loads(sys.stdin.readline())
    # Before anything starts a thread or touches memory, both of which then stay near.
    os.sched_setaffinity(0, order["cpus"])
    go = threading.Event()
    threading.Thread(target=_listen, args=(go,), daemon=True).start()

    def answer(**fields: object) -> None:
        print(json.dumps(fields), file=answers)

    try:
        work, pace = load(order["settings"], len(order["cpus"])), Pace(**order["pace"])
        _forget_peak_memory()
        start_s = time.monotonic()
        for call in itertools.islice(itertools.cycle(work.calls), pace.warm_up):
            call()
        call_s = (time.monotonic() - start_s) / pace.warm_up if pace.warm_up else None
        answer(
            description=work.description,
            call_s=call_s,
            calls=len(work.calls),
            private_bytes=_status_bytes("RssAnon"),
        )
        go.wait()
        answer(**measure(work, pace), memory_bytes=_status_bytes("VmHWM"), cpus=_cpus_in_use())
        # The slower instances must not finish on an idle machine.
        for call in itertools.cycle(work.calls):
            call()
    except InputError as error:
        answer(error=str(error))


def measure(
    work: Work, pace: Pace, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Any]:
    """By the clock, it ends only after a whole pass, so that every model meets the same rows."""
    latencies_s: list[float] = []
    rows = 0
    start_s = now_s = clock()
    for call, count in itertools.cycle(zip(work.calls, work.rows, strict=True)):
        call()
        before_s, now_s = now_s, clock()
        latencies_s.append(now_s - before_s)
        rows += count
        if pace.iterations is None:
            if len(latencies_s) % len(work.calls) == 0 and now_s - start_s >= pace.seconds:
                break
        elif len(latencies_s) == pace.iterations:
            break
    return {"rows_per_s": rows / (now_s - start_s), "latencies_s": latencies_s}


def _status_bytes(name: str) -> int | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return int(line.split()[1]) * 1024
    return None


def _listen(go: threading.Event) -> None:
    sys.stdin.readline()
    go.set()
    sys.stdin.read()
    os._exit(0)  # The command has ended, or was killed.


def _forget_peak_memory() -> None:
    """Loading holds more than serving does."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _cpus_in_use() -> list[int]:
    cpus: set[int] = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(int(thread.name))
    return sorted(cpus)
