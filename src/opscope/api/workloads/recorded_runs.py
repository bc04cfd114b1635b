"""Runs that `comm record` wrote: finished, killed, or hanging at this moment."""

import contextlib
from pathlib import Path
from typing import Any

from opscope.comm.recording.journal import journal_file, journal_files, read_journal
from opscope.comm.recording.transcribing import events_in
from opscope.store.folder import locked, rank_file, table_stem
from opscope.store.leftovers import finish_dead_ranks
from opscope.store.manifest import MANIFEST, read_manifest, write_json
from opscope.store.run import RunFolder
from opscope.store.workloads import write_events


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
