"""Finishes the files of processes that were killed, as a pool's workers routinely are."""

import contextlib
import os
import platform
from pathlib import Path

from opscope.store.folder import locked, rank_file, table_stem
from opscope.store.manifest import write_json
from opscope.store.run import RunFolder
from opscope.store.schema import SCHEMAS
from opscope.store.twin import ParquetTwin


def finish_dead_ranks(store: RunFolder) -> None:
    # If this fails too, the streams stay, and read just as well.
    with contextlib.suppress(OSError), locked(store.folder):
        for rank in store.ranks():
            record = store.rank_record(rank)
            is_here = record.get("host") == platform.node()
            if record["status"] == "recording" and is_here and not _is_alive(record["pid"]):
                for table in SCHEMAS:
                    _convert(store, table, rank, table_stem(store.folder, table, rank))
                write_json(rank_file(store.folder, rank), record | {"status": "killed"})


def _convert(store: RunFolder, table: str, rank: int, stem: Path) -> None:
    if stem.with_suffix(".arrows").exists():
        twin = ParquetTwin(stem.with_suffix(".parquet"), SCHEMAS[table])
        for batch in store.batches(table, rank):
            twin.add(batch)
        if twin.finish():
            stem.with_suffix(".arrows").unlink()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
