"""A file that may be created, edited or broken while the program that reads it runs."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from opscope.errors import InputError
from opscope.inputs.limits import MAX_JSON_BYTES
from opscope.inputs.text import read_bytes

T = TypeVar("T")

# Two edits within one tick of the file system's clock leave the same times behind. The tick is
# at most 10 ms where times have fractions, and up to 2 s where they have none.
_FINE_TICK_S = 0.05
_COARSE_TICK_S = 2.05
# Saving a file empties it first. Only after this long is it empty for good.
_EMPTY_GRACE_S = 0.5
_PARSE_ATTEMPTS = 3


class _Status(NamedTuple):
    device: int
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int  # which, unlike the time before it, `cp -p` and `touch` cannot set back


# None stands for a file that is absent, and text for the reason why one cannot be read.
_Stamp = _Status | str | None
_Content = bytes | str | None


@dataclass(frozen=True)
class _State(Generic[T]):
    """Replaced as a whole, so that neither another thread nor a fork meets half an update."""

    value: T
    source: _Content = None  # what `value` was parsed from
    broken: _Content = None  # what was last reported
    stamp: _Stamp = None
    stamp_seen_s: float = 0
    settled: bool = True  # no edit can leave `stamp` as it is


class LiveFile(Generic[T]):
    """The parsed content of a file, kept up to date by whoever asks for it."""

    def __init__(
        self, file: Path, parse: Callable[[Path], T], missing: T, report: Callable[[str], None]
    ) -> None:
        self._file = file.absolute()  # the program may change its folder
        self._name = os.fspath(self._file)
        self._parse = parse
        self._missing = missing
        self._report = report
        self._state = _State(missing)
        # One for each process: a fork copies a lock that is held, but not the thread holding it.
        self._locks: dict[int, threading.RLock] = {}

    def current(self) -> T:
        """Return the last good value, the same object until the content changes. Never raises."""
        state = self._state
        if state.settled and self._stamp() == state.stamp:
            return state.value
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            state, problem = self._refreshed(self._state)
            self._state = state
        if problem is not None:
            with contextlib.suppress(Exception):
                self._report(problem)
        return state.value

    def _refreshed(self, state: _State[T]) -> tuple[_State[T], str | None]:
        """Return the next state, and the problem if there is a new one."""
        stamp = self._stamp()
        now_s = time.monotonic()
        if stamp is None:
            return _State(self._missing), None
        seen_s = state.stamp_seen_s if stamp == state.stamp else now_s
        # Timed on our own clock, since that of a file server can be off by any amount.
        settled = now_s - seen_s > _tick_s(stamp)
        seen = replace(state, stamp=stamp, stamp_seen_s=seen_s, settled=settled)
        unsure = replace(seen, settled=False)

        content = self._content()
        if content == state.source:
            return replace(seen, broken=None), None
        if content == state.broken:
            return seen, None
        if content == b"" and max(now_s - seen_s, _age_s(stamp, state.stamp)) < _EMPTY_GRACE_S:
            return unsure, None

        # `parse` opens the file for itself, and may meet it in the middle of a save. If that save
        # restores the same bytes within a tick, only trying again shows that nothing is wrong.
        for _ in range(_PARSE_ATTEMPTS):
            outcome, problem = self._parsed(seen, content)
            if self._content() != content or self._stamp() != stamp:
                return unsure, None
            if problem is None:
                break
        return outcome, problem

    def _parsed(self, state: _State[T], content: bytes | str) -> tuple[_State[T], str | None]:
        if isinstance(content, str):
            problem = content
        elif not content:
            problem = f"{self._file}: the file is empty; write the settings in it"
        else:
            try:
                value = self._parse(self._file)
            except InputError as error:
                problem = str(error)
            except Exception as error:  # A fault of ours must not stop the user's model either.
                problem = f"{self._file}: cannot be read ({type(error).__name__}: {error})"
            else:
                return replace(state, value=value, source=content, broken=None), None
        return replace(state, broken=content), problem

    def _stamp(self) -> _Stamp:
        try:
            found = os.stat(self._name)  # noqa: PTH116 (on every forward; Path.stat is slower)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            return str(error)
        return _Status(
            found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        )

    def _content(self) -> bytes | str:
        try:
            return read_bytes(self._file, MAX_JSON_BYTES)
        except InputError as error:
            return str(error)


def _tick_s(stamp: _Stamp) -> float:
    is_coarse = isinstance(stamp, _Status) and stamp.changed_ns % 1_000_000_000 == 0
    return _COARSE_TICK_S if is_coarse else _FINE_TICK_S


def _age_s(stamp: _Stamp, before: _Stamp) -> float:
    """Return how long ago the file was written, or 0 if its times cannot tell."""
    if not isinstance(stamp, _Status) or _tick_s(stamp) > _EMPTY_GRACE_S:
        return 0
    # Emptying a file sets its size a moment before its times.
    if isinstance(before, _Status) and before.changed_ns == stamp.changed_ns:
        return 0
    return time.time() - stamp.changed_ns / 1e9
