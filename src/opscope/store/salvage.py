"""Reading what is left of a run that is cut off, damaged, or in a newer format."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.messages import printable
from opscope.store.folder import rank_file, table_stem
from opscope.store.manifest import MANIFEST, damaged_fields, read_json
from opscope.store.rebuild import TENSOR_COLUMNS, rebuilt_ops
from opscope.store.remains import Remains
from opscope.store.run import RunFolder
from opscope.store.schema import FORMAT_NAME, FORMAT_VERSION, SCHEMAS
from opscope.store.tables import schema_of

_TABLE_FILE = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.(?:arrows|parquet)")
_RANK_FILE = re.compile(r"(0|[1-9][0-9]{0,8})\.json")
_ENDINGS = {
    "killed": "was killed",
    "stopped": "stopped recording early",
    "recording": "is still recording, or was killed",
}


def has_tables(folder: Path) -> bool:
    return any(_ranks_in(folder / table, _TABLE_FILE) for table in SCHEMAS)


class SalvagedFolder(RunFolder):
    """Where `RunFolder` raises, this adds a notice and goes on. Reading may add more."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._payloads = {}
        self._remarks: dict[str, None] = {}
        self._damage: dict[str, None] = {}
        self._lost_payloads: dict[int, str] = {}
        self._records: dict[int, dict[str, Any]] = {}
        self.manifest = self._read_manifest()
        in_tables = (_ranks_in(folder / table, _TABLE_FILE) for table in SCHEMAS)
        self._ranks = sorted(_ranks_in(folder / "ranks", _RANK_FILE).union(*in_tables))
        models = (self.rank_record(rank)["model"] for rank in self._ranks)
        self.manifest["model"] = self.manifest["model"] or next(filter(None, models), [])
        if self._is_newer() and not has_tables(folder):
            raise InputError(
                f"{folder}: the run has format version {self.manifest['format_version']}, and no "
                "table that this opscope knows; upgrade opscope"
            )

    def ranks(self) -> list[int]:
        return self._ranks

    def rank_record(self, rank: int) -> dict[str, Any]:
        if rank not in self._records:
            self._records[rank] = self._read_record(rank)
        record = self._records[rank]
        return record | {"model": record["model"] or self.manifest["model"]}

    def notices(self) -> list[str]:
        recorded = super().notices()
        found = [*self._remarks, *self._damage, *self._lost_payloads.values()]
        return [*map(printable, found), *recorded]

    def is_whole(self) -> bool:
        return super().is_whole() and not self._damage and not self._lost_payloads

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        schema = schema_of(table, columns)
        if table == "ops":
            return self._ops(rank, schema)
        return self._remains(table, rank).batches(schema)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        try:
            return super().payload(row)
        except InputError as error:
            self._lost_payloads.setdefault(row["rank"], str(error))  # One shard holds hundreds.
            raise

    def _remains(self, table: str, rank: int) -> Remains:
        return Remains(table_stem(self.folder, table, rank), table, rank, self._report)

    def _report(self, problem: str) -> None:
        self._damage[problem] = None

    def _ops(self, rank: int, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        remains = self._remains("ops", rank)
        read = [np.empty(0, np.int64)]
        for batch in remains.batches(schema_of("ops", list({*schema.names, "op"}))):
            if remains.is_damaged:  # Rebuild all the rest, so that the rows stay in order.
                break
            read.append(batch["op"].to_numpy())
            yield batch.select(schema.names)
        # A kill can fall between the two tables' writes.
        if remains.is_damaged or not remains.exists or not self._is_complete(rank):
            tensors = self.batches("tensors", rank, TENSOR_COLUMNS)
            model = self.rank_record(rank)["model"]
            for rows in rebuilt_ops(tensors, np.concatenate(read), model):
                self._report(
                    f"{self.folder}: ops of rank {rank} were rebuilt from its tensors, "
                    "without their arguments and source lines"
                )
                yield pa.RecordBatch.from_pylist(rows, schema)

    def _is_complete(self, rank: int) -> bool:
        return bool(self.rank_record(rank)["status"] == "complete")

    def _is_newer(self) -> bool:
        version = self.manifest["format_version"]
        return not isinstance(version, int) or version > FORMAT_VERSION

    def _read_manifest(self) -> dict[str, Any]:
        file = self.folder / MANIFEST
        found = self._read_json(file, "the tables were read without it")
        defaults = {"format_version": FORMAT_VERSION, "kind": "dump", "command": []}
        defaults |= {"launch": None, "created": None, "versions": {}, "hardware": {}, "numbers": {}}
        if found and found.get("format") != FORMAT_NAME:
            self._report(f"{file}: opscope did not write it; the tables were read without it")
            found = {}
        for key in damaged_fields(found):
            self._report(f'{file}: "{key}" is damaged, and was left out')
            del found[key]
        self.manifest = defaults | found | {"format": FORMAT_NAME, "model": _model_in(found)}
        if self._is_newer():
            self._remarks[
                f"{file}: the run has format version {self.manifest['format_version']}, and only "
                f"what version {FORMAT_VERSION} has was read; upgrade opscope to read it all"
            ] = None
        return self.manifest

    def _read_record(self, rank: int) -> dict[str, Any]:
        found = self._read_json(rank_file(self.folder, rank), "the rank may not have finished")
        status, notices = str(found.get("status", "recording")), found.get("notices")
        if found and status != "complete":
            ending = _ENDINGS.get(status, f'has the status "{status}"')
            self._report(f"{self.folder}: rank {rank} {ending}; its finished rounds were read")
        present = {table for table in SCHEMAS if self._remains(table, rank).exists}
        if present and present <= {"ops", "rounds"}:
            self._report(f"{table_stem(self.folder, 'tensors', rank)}.parquet: missing")
        elif not present and _model_in(found) and has_tables(self.folder):
            self._remarks[f"{self.folder}: rank {rank} has no tables"] = None
        texts = [n for n in notices if isinstance(n, str)] if isinstance(notices, list) else []
        read = {"rank": rank, "status": status, "notices": texts, "model": _model_in(found)}
        return {"unmatched": {}} | found | read

    def _read_json(self, file: Path, consequence: str) -> dict[str, Any]:
        try:
            return read_json(file)
        except InputError:
            state = "cut off or damaged" if os.path.lexists(file) else "missing"
            self._report(f"{file}: {state}; {consequence}")
            return {}


def _ranks_in(folder: Path, pattern: re.Pattern[str]) -> set[int]:
    try:
        named = ((file, pattern.fullmatch(file.name)) for file in folder.iterdir())
        # An empty rank file only says that a process arrived.
        return {int(name[1]) for file, name in named if name and file.stat().st_size}
    except OSError:
        return set()


def _model_in(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    model = record.get("model")
    defaults = {"type": "", "parent": None, "level": "module", "id": None}
    units = model if isinstance(model, list) else []
    named = (unit for unit in units if isinstance(unit, dict) and isinstance(unit.get("path"), str))
    return [
        unit | {key: unit[key] if _is_text(unit.get(key)) else defaults[key] for key in defaults}
        for unit in named
    ]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()
