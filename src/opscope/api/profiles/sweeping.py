"""Records one target at several thread counts.

The run with the most threads is the folder itself, so that a sweep is an ordinary profile too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from opscope.api.running.targets import Recorded
from opscope.errors import InputError
from opscope.messages import counted, say
from opscope.store.folder import sweep_folder
from opscope.store.launch import current_launch
from opscope.timing.machine import MAX_THREADS, store_peaks


def parse_threads(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if not (part.isdecimal() and len(part) < 6 and 1 <= int(part) <= MAX_THREADS):
            raise InputError(
                f'--threads: "{part}" is not a thread count from 1 to {MAX_THREADS}; '
                "write 4 to set it, or 1,2,4 to sweep"
            )
    counts = sorted({int(part) for part in parts})
    if len(counts) > 1 and current_launch().world_size > 1:
        raise InputError("--threads: a sweep starts the program again, so give one count a launch")
    return counts


def record_sweep(
    record: Callable[[Path | None, int], Recorded], out: Path | None, counts: Sequence[int]
) -> Recorded:
    """`record` is given a folder and a thread count. The first run that fails ends the sweep."""
    first: Recorded | None = None
    for position, threads in enumerate(reversed(counts)):
        say(f"run {position + 1} of {len(counts)}: {counted(threads, 'thread')}")
        recorded = record(sweep_folder(first.folder, threads) if first else out, threads)
        store_peaks(recorded.folder)
        first = replace(first or recorded, exit_code=recorded.exit_code)
        if first.exit_code:
            break
    assert first is not None
    return first
