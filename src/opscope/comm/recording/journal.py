"""What one rank did, written down before it does it, so that a hang or a kill hides nothing.

A journal is a file of JSON lines: a header, and then the records below.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opscope.errors import InputError
from opscope.messages import gist
from opscope.store.folder import rank_file

FORMAT_NAME, FORMAT_VERSION = "opscope-journal", 1


@dataclass(frozen=True)
class Group:
    """A process group, noted before its first use."""

    # torch's name for it, which all its members share, and the one that its maker gave it.
    key: str
    label: str
    ranks: list[int]


@dataclass(frozen=True)
class Entry:
    """A collective, or a send or receive, that is about to be launched."""

    time_ns: int
    op: str
    # Counts the journal's groups.
    group: int
    bytes: int
    dtype: str
    is_async: bool
    phase: str
    path: str | None = None
    # The world rank at the other end, or at the root.
    peer: int | None = None
    # Of an uneven all-to-all: the bytes for each member, and from each.
    sent: list[int] | None = None
    received: list[int] | None = None
    # What the caller uses the group for, if it is a known library.
    purpose: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Wait:
    """The rank starts to wait for these entries, or with `is_over` has them."""

    time_ns: int
    entries: list[int]
    is_over: bool = False
    # Waits in C++ cannot be seen. This one is inferred, and a later one for the same entry wins.
    is_inferred: bool = False
    # Who turned out to send, where anyone could have.
    sender: int | None = None


Moment = Literal["forward", "backward", "backward_end", "optimizer", "end"]


@dataclass(frozen=True)
class Mark:
    time_ns: int
    moment: Moment


Record = Group | Entry | Wait | Mark
_TYPES: dict[str, type[Record]] = {"group": Group, "entry": Entry, "wait": Wait, "mark": Mark}
_NAMES = {record_type: name for name, record_type in _TYPES.items()}


@dataclass
class Journal:
    rank: int
    world_size: int
    # The other ranks were pretended, so no time means anything.
    is_fake: bool
    # When `time_ns` was 0, in nanoseconds since 1970.
    epoch_ns: int
    groups: list[Group] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    # The entries, waits and marks, in the order that they happened.
    timeline: list[Entry | Wait | Mark] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        last = self.timeline[-1] if self.timeline else None
        return isinstance(last, Mark) and last.moment == "end"


def journal_file(folder: Path, slot: int) -> Path:
    return rank_file(folder, slot).with_name(f"rank-{slot}.jsonl")


class JournalWriter:
    def __init__(self, file: Path, rank: int, world_size: int, is_fake: bool) -> None:
        self._descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._start_ns = time.perf_counter_ns()
        header = {"rank": rank, "world_size": world_size, "is_fake": is_fake}
        stamp = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION}
        self._write(stamp | header | {"epoch_ns": time.time_ns()})

    def now_ns(self) -> int:
        return time.perf_counter_ns() - self._start_ns

    def add(self, record: Record) -> None:
        fields = {name: value for name, value in vars(record).items() if value is not None}
        self._write({"type": _NAMES[type(record)], **fields})

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, fields: dict[str, Any]) -> None:
        line = (json.dumps(fields, separators=(",", ":")) + "\n").encode()
        while line:
            line = line[os.write(self._descriptor, line) :]


def journal_files(folder: Path) -> list[Path]:
    files = {file.stem.partition("-")[2]: file for file in folder.glob("ranks/rank-*.jsonl")}
    return [files[slot] for slot in sorted(filter(str.isdecimal, files), key=int)]


def read_journals(folder: Path, only_first: bool = False) -> dict[int, Journal]:
    """Read every rank's journal. Where a rank was started again, its last life counts."""
    journals = filter(None, map(read_journal, journal_files(folder)[: 1 if only_first else None]))
    by_rank = {j.rank: j for j in sorted(journals, key=lambda journal: journal.epoch_ns)}
    return dict(sorted(by_rank.items()))


def read_journal(file: Path, only_header: bool = False) -> Journal | None:
    journal, number = None, 0
    try:
        with file.open("rb") as stream:
            content = stream.readline() if only_header else stream.read()
        # What follows the last line break is being written, or was cut off by a kill.
        for number, line in enumerate(content.split(b"\n")[:-1], 1):  # noqa: B007
            fields = json.loads(line, parse_int=_whole_number)
            if journal is None:
                journal = _begin(fields)
            else:
                _extend(journal, _checkers()[_TYPES[fields.pop("type")]](fields))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = gist(error).partition(" [type=")[0]
        raise InputError(f"{file}:{number}: damaged ({reason}); copy the run again") from None
    return journal


def _whole_number(text: str) -> int:
    if not 0 <= (number := int(text)) < 2**62:
        raise ValueError(f"{text} is out of range")
    return number


@functools.cache
def _checkers() -> dict[type, Callable[[object], Any]]:
    from pydantic import TypeAdapter  # A program that is being recorded can do without it.

    return {kind: TypeAdapter(kind).validate_python for kind in (Journal, *_TYPES.values())}


def _begin(header: dict[str, Any]) -> Journal:
    if header.get("format") != FORMAT_NAME:
        raise InputError("opscope did not write this file; move it out of the run")
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"the journal has format version {header['format_version']}, and this opscope reads "
            f"up to {FORMAT_VERSION}; upgrade opscope"
        )
    journal: Journal = _checkers()[Journal](header)
    return journal


def _extend(journal: Journal, record: Record) -> None:
    if isinstance(record, Group):
        journal.groups.append(record)
        return
    if isinstance(record, Entry):
        if record.group not in range(len(journal.groups)):
            raise LookupError(f"no group {record.group}")
        journal.entries.append(record)
    elif isinstance(record, Wait) and max(record.entries) >= len(journal.entries):
        raise LookupError(f"no entry {max(record.entries)}")
    journal.timeline.append(record)
