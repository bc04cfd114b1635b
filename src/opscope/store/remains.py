"""The rows that can still be read from one rank's part of a table."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.messages import counted

_BATCH_ROWS = 1 << 15
# Without these, a row says nothing.
_NEEDED = {
    "tensors": {"path", "phase", "round", "call", "role", "index", "op"},
    "ops": {"path", "phase", "round", "call", "op"},
}
_FAULTS = (OSError, ValueError, OverflowError, pa.ArrowException)


class Remains:
    def __init__(self, stem: Path, table: str, rank: int, report: Callable[[str], None]) -> None:
        self._stream, self._parquet = stem.with_suffix(".arrows"), stem.with_suffix(".parquet")
        self._needed, self._rank, self._report = _NEEDED.get(table, set()), rank, report
        self.is_damaged = False

    @property
    def exists(self) -> bool:
        return os.path.lexists(self._stream) or os.path.lexists(self._parquet)

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield batches of this schema, whichever columns the file has."""
        # The Parquet file only gets its name once it is whole.
        if not self._parquet.exists():
            with contextlib.suppress(FileNotFoundError):
                yield from self._read_stream(schema)
                return
        if self._parquet.exists():
            yield from self._read_parquet(schema)

    def _read_stream(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        count = 0
        try:
            with pa.OSFile(str(self._stream)) as source:
                reader = pa.ipc.open_stream(source)
                if self._has_identity(self._stream, reader.schema):
                    for batch in reader:
                        yield self._conformed(self._stream, batch, schema)
                        count += batch.num_rows
        except FileNotFoundError:  # Its process has just closed it, or never wrote it.
            raise
        except _FAULTS:
            self._lose(f"{self._stream}: cut off or damaged after {counted(count, 'row')}")

    def _read_parquet(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        try:
            parquet = pq.ParquetFile(self._parquet)
            found = parquet.schema_arrow
            present = [name for name in schema.names if name in found.names]
        except _FAULTS:
            self._lose(f"{self._parquet}: cut off or damaged, so none of its rows can be read")
            return
        with parquet:
            groups = parquet.num_row_groups if self._has_identity(self._parquet, found) else 0
            for group in range(groups):
                try:
                    for batch in parquet.iter_batches(_BATCH_ROWS, [group], present):
                        yield self._conformed(self._parquet, batch, schema)
                except _FAULTS:
                    self._lose(f"{self._parquet}: part {group + 1} of {groups} is damaged")

    def _has_identity(self, file: Path, found: pa.Schema) -> bool:
        if missing := sorted(self._needed.difference(found.names)):
            self._lose(f'{file}: has no column "{missing[0]}"', "upgrade opscope, or copy it again")
        return not missing

    def _conformed(self, file: Path, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        columns = []
        for field in schema:
            column = pa.nulls(batch.num_rows, field.type)
            if field.name in batch.schema.names:
                given = batch[field.name]
                given.validate(full=True)
                try:
                    column = given if given.type == field.type else given.cast(field.type)
                except _FAULTS:
                    self._report(
                        f'{file}: "{field.name}" is of type {given.type}, and was left out'
                    )
            elif field.name == "rank":
                column = pa.repeat(self._rank, batch.num_rows)
            if field.name in self._needed and column.null_count:
                raise ValueError(f"{field.name} is null")
            columns.append(column)
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _lose(self, problem: str, fix: str = "copy the run again") -> None:
        self.is_damaged = True
        self._report(f"{problem}; {fix}")
