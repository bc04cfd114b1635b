"""Writes a profile in other tools' formats."""

import sys
from collections.abc import Iterator
from pathlib import Path

from opscope.api.written_files import check_replaceable, written_whole
from opscope.errors import InputError
from opscope.formats.perfetto import write_trace
from opscope.report.profile_table import STDERR_PREFIX, table_lines
from opscope.timing.nodes import node_tables
from opscope.timing.reader import Reader
from opscope.timing.timeline import timeline

# As in GGML_GRAPH_PROFILE=stderr.
STDERR = Path("stderr")


def check_file(file: Path, force: bool) -> None:
    check_replaceable(file, force or file == STDERR)


def export_perfetto(reader: Reader, file: Path) -> int:
    """Return the number of slices."""
    if file == STDERR:
        raise InputError("-o: stderr is for --format markdown; give the name of a file")
    with written_whole(file) as stream:
        count = write_trace(stream, timeline(reader))
        reader.require_matches()
    return count


def export_markdown(reader: Reader, file: Path) -> int:
    """Write a table for every phase of every round, and return the number of ops."""
    count = 0

    def lines() -> Iterator[str]:
        nonlocal count
        for line in table_lines(node_tables(reader, lambda _: True), len(reader.store.ranks()) > 1):
            count += line[2:3].isdecimal()
            yield line
        reader.require_matches()

    if file == STDERR:
        sys.stderr.writelines(f"{STDERR_PREFIX}{line}\n" for line in lines() if line[:1] == "|")
    else:
        with written_whole(file) as stream:
            stream.writelines(f"{line}\n".encode() for line in lines())
    return count
