"""Runs that `comm record` wrote: finished, killed, or hanging at this moment."""

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple

from opscope.comm.recording.journal import (
    Journal,
    journal_file,
    journal_files,
    read_journal,
    read_journals,
)
from opscope.comm.recording.stalls import Fate, Hang, find_hang
from opscope.comm.recording.transcribing import events_in
from opscope.store.folder import locked, rank_file, table_stem
from opscope.store.leftovers import finish_dead_ranks
from opscope.store.manifest import MANIFEST, read_manifest, write_json
from opscope.store.run import RunFolder
from opscope.store.workloads import write_events

# In a job that is well, some rank is always ahead of another. Only a longer wait is a hang.
_PATIENCE_NS = 2_000_000_000


class Recording(NamedTuple):
    journals: dict[int, Journal]
    hang: Hang | None
    is_live: bool


def read_recording(run: RunFolder, may_hang: bool = True) -> Recording:
    """Unless it may hang, only the first rank's journal is read."""
    now_ns = time.time_ns()  # Before reading, which a job that is well does not wait for.
    journals = read_journals(run.folder, only_first=not may_hang)
    fates = {journal.rank: _fate(run, journal) for journal in journals.values()}
    is_real = not any(journal.is_fake for journal in journals.values())
    hang = find_hang(journals, fates) if may_hang and is_real else None
    is_live = "running" in fates.values()
    if hang and is_live and not _has_lasted(hang, now_ns):
        hang = None
    return Recording(journals, hang, is_live)


def _fate(run: RunFolder, journal: Journal) -> Fate:
    status = run.rank_record(journal.rank)["status"] if journal.rank in run.ranks() else "recording"
    if journal.has_ended or status == "complete":
        return "exited"
    return "running" if status == "recording" else "killed"


def _has_lasted(hang: Hang, now_ns: int) -> bool:
    since_ns = min(arrival.time_ns for arrival in hang.stalls[0].entered)
    return now_ns - since_ns > _PATIENCE_NS


def settle(folder: Path, only_rank: int | None = None) -> None:
    """Turn the journals of ranks that have ended, in whatever way, into the table `events`."""
    if not journal_files(folder):
        return
    run = RunFolder(folder)
    finish_dead_ranks(run)
    # In a folder that cannot be written, the journals still tell of a hang.
    with contextlib.suppress(OSError), locked(folder):
        for rank in run.ranks() if only_rank is None else {only_rank} & set(run.ranks()):
            record, file = run.rank_record(rank), journal_file(folder, rank)
            is_done = table_stem(folder, "events", rank).with_suffix(".parquet").exists()
            if not is_done and record["status"] != "recording" and file.exists():
                _transcribe(folder, rank, record)


def _transcribe(folder: Path, rank: int, record: dict[str, Any]) -> None:
    journal = read_journal(journal_file(folder, rank))
    if journal is None:
        return
    write_events(folder, rank, events_in(journal))
    write_json(rank_file(folder, rank), record)
    manifest = read_manifest(folder)
    about = {"source": "recorded", "steps": 1, **manifest.get("workload", {})}
    about |= {"world_size": journal.world_size, "is_fake": journal.is_fake}
    write_json(folder / MANIFEST, manifest | {"workload": about})
