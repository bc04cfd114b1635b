"""Takes stock of one round folder, reading only headers. It never follows a link."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from opscope.errors import InputError
from opscope.formats.atb.binfile import BinFile, read_header
from opscope.formats.atb.csv_read import CsvRow, read_csv
from opscope.formats.atb.layout import (
    OP_FOLDER,
    PARAMETERS,
    STATISTICS,
    TENSOR_FILE,
    Slot,
    id_and_names,
)
from opscope.inputs.limits import MAX_JSON_BYTES, MAX_NESTING


@dataclass(slots=True)
class Entry:
    """All that the folder says of one tensor."""

    row: CsvRow | None = None
    header: BinFile | None = None
    holder: BinFile | None = None  # where its bytes are, stubs followed
    problem: str | None = None


class RoundScan:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[Slot, Entry] = {}
        self.notices: list[str] = []
        self._parameter_files: dict[str, Path] = {}
        self._visit(folder, "")
        self._add_rows()
        self._follow_stubs()
        self.notices += [entry.problem for entry in self.entries.values() if entry.problem]

    def arguments(self, op_folder: str) -> str | None:
        """Return the op's op_param.json, if it has one that is a JSON object."""
        file = self._parameter_files.get(op_folder)
        if file is None:
            return None
        try:
            with file.open("rb") as stream:
                content = json.loads(stream.read(min(file.stat().st_size, MAX_JSON_BYTES)))
        except (OSError, ValueError, RecursionError):
            content = None
        if isinstance(content, dict):
            return json.dumps(content, separators=(",", ":"))
        self.notices.append(f"{file}: not a JSON object, and so ignored")
        return None

    def _list(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as listing:
                items = sorted(listing, key=lambda item: item.name)
        except OSError as error:
            self.notices.append(f"{folder}: cannot be read ({error.strerror}), and so ignored")
            return []
        plain = []
        for item in items:
            if item.is_dir(follow_symlinks=False) or item.is_file(follow_symlinks=False):
                plain.append(item)
            else:
                self.notices.append(f"{item.path}: a link or a special file, and so ignored")
        return plain

    def _visit(self, folder: Path, op_folder: str) -> None:
        for item in self._list(folder):
            if not item.is_dir():
                if item.name == PARAMETERS:
                    self._parameter_files[op_folder] = folder / item.name
            elif item.name in ("before", "after") and op_folder:
                self._add_files(folder / item.name, op_folder)
            elif op_folder.count("/") >= MAX_NESTING or not item.name.isprintable():
                self.notices.append(f"{item.path!a}: too deep or oddly named, and so ignored")
            elif OP_FOLDER.fullmatch(item.name):
                self._visit(folder / item.name, f"{op_folder}/{item.name}".lstrip("/"))

    def _add_files(self, folder: Path, op_folder: str) -> None:
        for item in self._list(folder):
            if named := TENSOR_FILE.fullmatch(item.name):
                slot = Slot(op_folder, f"{named[1]}put", int(named[2]))
                try:
                    self.entries[slot] = Entry(header=read_header(folder / item.name))
                except InputError as error:
                    self.entries[slot] = Entry(problem=str(error))

    def _add_rows(self) -> None:
        file = self.folder / STATISTICS
        if file.is_symlink() or not file.is_file():
            return
        try:
            rows = read_csv(file)
        except InputError as error:
            if not self.entries:
                raise
            self.notices.append(f"{error} (the .bin files were read without it)")
            return
        for slot, row in rows.items():
            entry = self.entries.setdefault(slot, Entry())
            entry.row = row
            if row.has_file and entry.header is None and entry.problem is None:
                entry.problem = f"{self.folder}/{slot.file}: missing; copy the dump again"

    def _follow_stubs(self) -> None:
        # A stub's text is only ever looked up here, never used as a path.
        by_name = {
            (slot.op.partition("/")[0], f"{id_and_names(slot.op)[0]}_{slot.file_name}"): header
            for slot, entry in self.entries.items()
            if (header := entry.header) is not None
        }
        for slot, entry in self.entries.items():
            if entry.header is not None:
                try:
                    entry.holder = _holder(entry.header, slot.op.partition("/")[0], by_name)
                except InputError as error:
                    entry.problem = str(error)


def _holder(start: BinFile, layer: str, by_name: dict[tuple[str, str], BinFile]) -> BinFile | None:
    header: BinFile | None = start
    for _ in range(MAX_NESTING):
        if header is None:
            break
        if header.refers_to is None:
            start.check_size(header.size_bytes)
            return header
        if header.refers_to == header.file.name:  # A kernel's, at filter level 2.
            return None
        header = by_name.get((layer, header.refers_to))
    raise InputError(
        f'{start.file}: refers to "{start.refers_to}", which no file of its layer holds; '
        "copy the dump again"
    )
