"""One rank's part of a table: an Arrow stream while recording, Parquet afterwards."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.store.schema import SCHEMAS
from opscope.store.twin import ParquetTwin

_BATCH_ROWS = 1 << 15


class StreamWriter:
    """The stream is what outlives a kill. Its Parquet twin grows beside it, in the background.

    With `twin_at_close` it is written at the end instead, when it takes a core from no timed op.
    """

    def __init__(self, file: Path, schema: pa.Schema, twin_at_close: bool = False) -> None:
        self._twin_at_close = twin_at_close
        file.parent.mkdir(exist_ok=True)
        self._file = file
        self._stream = file.open("wb", buffering=0)
        self.size_bytes = 0
        self.append(schema.serialize())
        self._twin = ParquetTwin(file.with_suffix(".parquet"), schema)

    def append(self, message: pa.Buffer) -> None:
        rest = memoryview(message)
        while rest:
            rest = rest[self._stream.write(rest) :]
        self.size_bytes += message.size

    def keep(self, batch: pa.RecordBatch) -> None:
        """What was appended will not be cut back."""
        if not self._twin_at_close:
            self._twin.add(batch)

    def cut_back(self, size_bytes: int) -> None:
        self._stream.truncate(size_bytes)
        self.size_bytes = self._stream.seek(size_bytes)

    def close(self) -> None:
        self._stream.close()
        if self._twin_at_close:
            try:
                with pa.OSFile(str(self._file)) as source:
                    for batch in pa.ipc.open_stream(source):
                        self._twin.add(batch)
            except (pa.ArrowInvalid, OSError):
                return
        # Without room for the twin, the stream stays, and reads just as well.
        if self._twin.finish():
            self._file.unlink(missing_ok=True)


def schema_of(table: str, columns: Sequence[str] | None) -> pa.Schema:
    whole = SCHEMAS[table]
    return pa.schema(map(whole.field, columns), whole.metadata) if columns else whole


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Give a batch these columns. One that is newer than its run reads as null."""
    if batch.schema.names == schema.names:
        return batch
    present = set(batch.schema.names)
    columns = [batch[f.name] if f.name in present else pa.nulls(len(batch), f.type) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema.names)


def read_batches(stem: Path, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Read a part, in whichever form it is now. A stream that a kill cut short ends early."""
    try:
        source = pa.OSFile(str(stem.with_suffix(".arrows")))
    except FileNotFoundError:
        if stem.with_suffix(".parquet").exists():
            with pq.ParquetFile(stem.with_suffix(".parquet")) as parquet:
                yield from parquet.iter_batches(_BATCH_ROWS, columns=columns)
        return
    with source, contextlib.suppress(pa.ArrowInvalid, OSError):
        stream = pa.ipc.open_stream(source)
        present = [name for name in columns or stream.schema.names if name in stream.schema.names]
        for batch in stream:
            yield batch.select(present)
