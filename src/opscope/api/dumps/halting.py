"""Ends every rank of an --until-nan launch once one has found a NaN.

The ranks meet only in the run's folder: a collective of ours could hang, or disturb the program's.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opscope.store.folder import origin_file, rank_file
from opscope.store.launch import current_launch
from opscope.store.run import RunFolder
from opscope.values.nan.origin import first_origin

_RANKS_SECONDS = 60


def has_origin(folder: Path) -> bool:
    return first_origin(folder) is not None


def mute_aftermath(folder: Path) -> None:
    """A rank that stops breaks the others' collectives, whose tracebacks would bury the answer."""
    inner = sys.excepthook

    def report(*error: Any) -> None:
        if not has_origin(folder):
            inner(*error)

    sys.excepthook = report


def wait_for_ranks(store: RunFolder) -> None:
    """Another rank may yet find a NaN, or an earlier one."""
    launch = current_launch()
    others = [r for r in store.ranks() if r < launch.world_size and r != launch.rank]
    _wait(lambda: all(store.rank_record(rank)["status"] != "recording" for rank in others))


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[bool]:
    """Say whether this rank gives the answer.

    A launcher kills all ranks as soon as one fails, so the others stay until it has been given.
    """
    launch, given = current_launch(), origin_file(folder, 0).with_suffix(".given")
    is_found = has_origin(folder)
    if launch.rank and (rank_file(folder, 0).exists() or not is_found):
        if is_found:
            _wait(given.exists)
        yield False
        return
    try:
        yield True
    finally:
        with contextlib.suppress(OSError):
            if launch.world_size > 1:
                given.touch()


def _wait(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _RANKS_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.05)
