"""Reading a run: finished, killed, or still being recorded."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.store.folder import payload_folder, rank_file, table_stem
from opscope.store.manifest import read_json, read_manifest
from opscope.store.payloads import PayloadReader
from opscope.store.schema import SCHEMAS
from opscope.store.tables import conformed, read_batches, schema_of


class RunFolder:
    """Everything in a run, for opscope's own analyses. Users get the smaller `Run`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._payloads: dict[int, PayloadReader] = {}

    @property
    def is_profile(self) -> bool:
        return self.manifest.get("kind") == "profile"

    def ranks(self) -> list[int]:
        files = (self.folder / "ranks").glob("*.json")
        return sorted(int(f.stem) for f in files if f.stem.isdecimal() and f.stat().st_size)

    def rank_record(self, rank: int) -> dict[str, Any]:
        defaults = {"status": "recording", "notices": [], "unmatched": {}, "model": []}
        return defaults | read_json(rank_file(self.folder, rank))

    def recorded(self, field: str) -> list[Any]:
        """List a field of the ranks' records, from those that have it."""
        return [record[field] for record in map(self.rank_record, self.ranks()) if field in record]

    def notices(self) -> list[str]:
        texts = (text for rank in self.ranks() for text in self.rank_record(rank)["notices"])
        return list(dict.fromkeys(texts))

    def is_whole(self) -> bool:
        """Whether the recording ended as planned and nothing that has been read was damaged."""
        return all(self.rank_record(rank)["status"] == "complete" for rank in self.ranks())

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Read one rank's rows in the order written, without holding them all."""
        stem = table_stem(self.folder, table, rank)
        schema = schema_of(table, columns)
        try:
            for batch in read_batches(stem, columns):
                yield conformed(batch, schema)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{stem}.parquet: damaged ({error}); copy the run again") from error

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        if name not in SCHEMAS:
            raise InputError(f'{self.folder}: no table "{name}"; use one of {", ".join(SCHEMAS)}')
        empty = SCHEMAS[name].empty_table()
        schema = (empty.select(columns) if columns else empty).schema
        batches = [
            b.cast(schema) for rank in self.ranks() for b in self.batches(name, rank, columns)
        ]
        return pa.Table.from_batches(batches, schema)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        """Return the row-major bytes of a row of `tensors` that has a payload."""
        rank = row["rank"]
        if rank not in self._payloads:
            self._payloads[rank] = PayloadReader(payload_folder(self.folder, rank))
        data = self._payloads[rank].read(row["payload"])
        if row["view"] is None:
            return data

        item_size, offset, *strides = row["view"]
        try:
            # This constructor refuses a view that reaches outside its buffer.
            view: NDArray[Any] = np.ndarray(
                row["shape"], f"V{item_size}", data, offset, tuple(strides)
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.folder}: a damaged row ({error}); copy it again") from error
        return view.flatten().view(np.uint8)
