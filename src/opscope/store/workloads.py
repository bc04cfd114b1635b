"""Workloads as runs: the table `events`, and what the manifest says about it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.errors import InputError
from opscope.store.events import Event
from opscope.store.folder import create_run, locked, rank_file, table_stem
from opscope.store.manifest import MANIFEST, read_manifest, write_json
from opscope.store.schema import SCHEMAS

if TYPE_CHECKING:
    from opscope.store.run import RunFolder

KIND = "workload"
_SCHEMA = SCHEMAS["events"]
_BATCH_ROWS = 1 << 15


def create_workload(
    out: Path | None, label: str, force: bool, about: Mapping[str, Any], numbers: str
) -> Path:
    """Make the run, or join this launch's. `about` becomes the manifest's `workload`."""
    folder = create_run(out, KIND, label, force)
    with locked(folder):
        manifest = read_manifest(folder)
        manifest["numbers"]["events"] = numbers
        write_json(folder / MANIFEST, manifest | {"workload": dict(about)})
    return folder


def write_events(
    folder: Path, rank: int, events: Iterable[Event], notices: Sequence[str] = ()
) -> None:
    """Write a finished rank. One that may be killed uses a `RunWriter` and `event_batch`."""
    file = table_stem(folder, "events", rank).with_suffix(".parquet")
    schema = _SCHEMA.with_metadata({"numbers": read_manifest(folder)["numbers"]["events"]})
    # torchrun kills the ranks of a failed job as they write, and half a file would pass for done.
    partial, rest = file.with_name(f".{file.name}"), iter(events)
    try:
        file.parent.mkdir(exist_ok=True)
        with pq.ParquetWriter(partial, schema, write_statistics=False) as writer:
            while some := list(itertools.islice(rest, _BATCH_ROWS)):
                writer.write_batch(event_batch(some, rank))
        partial.replace(file)
        record = {"rank": rank, "status": "complete", "notices": list(notices)}
        write_json(rank_file(folder, rank), record)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"{file}: cannot be written ({error}); choose another folder") from error


def event_batch(events: Sequence[Event], rank: int) -> pa.RecordBatch:
    columns = zip(*events, strict=True) if events else [()] * len(Event._fields)
    named = {"rank": [rank] * len(events), **dict(zip(Event._fields, columns, strict=True))}
    return pa.RecordBatch.from_pydict(named, _SCHEMA)


def events_of(rows: pa.Table | pa.RecordBatch) -> list[Event]:
    """Turn one rank's rows into events. Of two rows for one event, the later is the newer."""
    columns = (rows[field].to_pylist() for field in Event._fields)
    events = map(Event._make, zip(*columns, strict=True))
    return list({event.event: event for event in events}.values())


def read_events(run: "RunFolder", rank: int) -> list[Event]:
    return events_of(pa.Table.from_batches(run.batches("events", rank), _SCHEMA))
