"""info/opscope: our own rows for what is in the tree, so that real names come back on reading.

Each round folder has an Arrow stream per table. msprobe never looks here.
"""

import json
from pathlib import Path

import pyarrow as pa

from opscope.errors import InputError
from opscope.formats.atb.layout import Row
from opscope.formats.atb.output import Output
from opscope.store.manifest import read_json
from opscope.store.schema import FORMAT_VERSION, SCHEMAS

# An op's row also has its folder, and a tensor's its file, within the round folder.
_SCHEMAS = {
    "rounds": SCHEMAS["rounds"],
    "ops": SCHEMAS["ops"].append(pa.field("folder", pa.string())),
    "tensors": SCHEMAS["tensors"].append(pa.field("file", pa.string())),
}
_RECORD = "process.json"
# The rows are a run's, and so is the version.
_FORMAT = {"format": "opscope-atb", "format_version": FORMAT_VERSION}
_FIX = "delete it to read the dump by ATB's names"


class Sidecar:
    def __init__(self, root: Path, process: str) -> None:
        self._root = root
        self.folder = root / "info" / "opscope" / process

    def write_record(self, output: Output, rank: int, model: list[Row]) -> None:
        output.replace(self.folder / _RECORD, json.dumps(_FORMAT | {"rank": rank, "model": model}))

    def append(self, output: Output, execution: int, table: str, columns: list[pa.Array]) -> None:
        schema = _SCHEMAS[table]
        message = pa.RecordBatch.from_arrays(columns, schema=schema).serialize()
        file = self.folder / f"{execution}-{table}.arrows"
        output.append(file, schema.serialize().to_pybytes(), memoryview(message))

    def read_record(self) -> Row | None:
        """Return the rank and the model tree, or None if opscope did not write this process."""
        file = self.folder / _RECORD
        if not self._is_in_tree(file):
            return None
        record = read_json(file)
        version = record.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{file}: it has format version {version}, and this opscope reads up to "
                f"{FORMAT_VERSION}; upgrade opscope, or {_FIX}"
            )
        if not isinstance(record.get("rank"), int) or not isinstance(record.get("model"), list):
            raise InputError(f"{file}: damaged; {_FIX}")
        return record

    def read(self, execution: int, table: str) -> list[Row]:
        file = self.folder / f"{execution}-{table}.arrows"
        if not self._is_in_tree(file):
            raise InputError(f"{file}: missing")
        try:
            with pa.OSFile(str(file)) as source:
                found = pa.ipc.open_stream(source).read_all()
            found.validate(full=True)
            rows: list[Row] = found.cast(_SCHEMAS[table]).to_pylist()
        except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
            raise InputError(f"{file}: damaged ({error})") from error
        return rows

    def _is_in_tree(self, file: Path) -> bool:
        return file.is_file() and file.resolve().is_relative_to(self._root.resolve())
