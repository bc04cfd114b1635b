"""One rank's part of a table: an Arrow stream while recording, Parquet afterwards."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP_ROWS = 1 << 15


class StreamWriter:
    def __init__(self, file: Path, schema: pa.Schema) -> None:
        file.parent.mkdir(exist_ok=True)
        self._file = file
        # Unbuffered: what `append` has returned from outlives a kill.
        self._stream = file.open("wb", buffering=0)
        self.size_bytes = 0
        self.append(schema.serialize())

    def append(self, message: pa.Buffer) -> None:
        rest = memoryview(message)
        while rest:
            rest = rest[self._stream.write(rest) :]
        self.size_bytes += message.size

    def cut_back(self, size_bytes: int) -> None:
        self._stream.truncate(size_bytes)
        self.size_bytes = self._stream.seek(size_bytes)

    def close(self) -> None:
        self._stream.close()
        # Without room for a second copy, the stream stays, and reads just as well.
        with contextlib.suppress(OSError):
            _convert_to_parquet(self._file)


def _convert_to_parquet(stream_file: Path) -> None:
    # Other engines skip names that start with a dot.
    partial = stream_file.with_name(f".{stream_file.stem}.partial")
    try:
        with pa.OSFile(str(stream_file)) as source:
            reader = pa.ipc.open_stream(source)
            texts = [field.name for field in reader.schema if field.type == pa.string()]
            with pq.ParquetWriter(
                partial, reader.schema, use_dictionary=texts, write_statistics=["path", "round"]
            ) as writer:
                for group in _row_groups(reader):
                    writer.write_table(group)
        partial.replace(stream_file.with_suffix(".parquet"))
        stream_file.unlink()
    finally:
        partial.unlink(missing_ok=True)


def _row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, rows = [], 0
    for batch in batches:
        group.append(batch)
        rows += batch.num_rows
        if rows >= _ROW_GROUP_ROWS:
            yield pa.Table.from_batches(group)
            group, rows = [], 0
    if group:
        yield pa.Table.from_batches(group)


def read_batches(stem: Path, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Read a part, in whichever form it is now. A stream that a kill cut short ends early."""
    try:
        source = pa.OSFile(str(stem.with_suffix(".arrows")))
    except FileNotFoundError:
        if stem.with_suffix(".parquet").exists():
            with pq.ParquetFile(stem.with_suffix(".parquet")) as parquet:
                yield from parquet.iter_batches(_ROW_GROUP_ROWS, columns=columns)
        return
    with source, contextlib.suppress(pa.ArrowInvalid, OSError):
        for batch in pa.ipc.open_stream(source):
            yield batch.select(columns) if columns else batch
