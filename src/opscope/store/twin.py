"""Writes a table as Parquet while it is recorded, so that closing a long run takes no time."""

import contextlib
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

# Small row groups first, so that a short run has little left to write at its end.
_FIRST_GROUP_ROWS, _MAX_GROUP_ROWS = 1 << 12, 1 << 15
# A batch of one row still takes kilobytes of memory.
_MAX_BATCHES = 256


class ParquetTwin:
    """It only ever fails quietly: the Arrow stream holds the same rows."""

    def __init__(self, file: Path, schema: pa.Schema) -> None:
        self._file, self._schema = file, schema
        # Other engines skip names that start with a dot.
        self._partial = file.with_name(f".{file.stem}.partial")
        self._writer: pq.ParquetWriter | None = None
        self._thread: threading.Thread | None = None
        self._failed = False
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_rows = self._written_rows = 0

    def add(self, batch: pa.RecordBatch) -> None:
        if self._failed:
            return
        self._waiting.append(batch)
        self._waiting_rows += batch.num_rows
        if len(self._waiting) >= _MAX_BATCHES:
            self._waiting = [pa.concat_batches(self._waiting)]
        if self._waiting_rows >= min(_FIRST_GROUP_ROWS + self._written_rows // 8, _MAX_GROUP_ROWS):
            self._join()
            self._thread = threading.Thread(
                target=self._write, args=(self._take(),), name="opscope-parquet", daemon=True
            )
            self._thread.start()

    def finish(self) -> bool:
        """Say whether the file is now whole and in place."""
        self._join()
        self._write(self._take())
        try:
            if self._writer is not None:
                self._writer.close()
            if not self._failed:
                self._partial.replace(self._file)
        except OSError:
            self._failed = True
        with contextlib.suppress(OSError):
            self._partial.unlink(missing_ok=True)
        return not self._failed

    def _take(self) -> pa.Table:
        group = pa.Table.from_batches(self._waiting, self._schema)
        self._waiting, self._waiting_rows = [], 0
        self._written_rows += group.num_rows
        return group

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _write(self, group: pa.Table) -> None:
        try:
            if self._writer is None:
                self._writer = self._open()
            if group.num_rows and not self._failed:
                self._writer.write_table(group)
        except Exception:
            self._failed = True

    def _open(self) -> pq.ParquetWriter:
        texts = [field.name for field in self._schema if field.type == pa.string()]
        return pq.ParquetWriter(
            self._partial, self._schema, use_dictionary=texts, write_statistics=["path", "round"]
        )
