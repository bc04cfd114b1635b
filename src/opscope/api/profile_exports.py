"""Writes a profile in other tools' formats."""

import contextlib
import gzip
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from opscope.errors import InputError
from opscope.formats.perfetto import write_trace
from opscope.report.profile_table import STDERR_PREFIX, table_lines
from opscope.timing.nodes import node_tables
from opscope.timing.reader import Reader
from opscope.timing.timeline import timeline

# As in GGML_GRAPH_PROFILE=stderr.
STDERR = Path("stderr")


def check_file(file: Path, force: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file}: is a folder; give the name of a file")
    if file != STDERR and file.is_file() and not force:
        raise InputError(f"{file}: it exists already; add --force to replace it")


def export_perfetto(reader: Reader, file: Path) -> int:
    """Return the number of slices."""
    if file == STDERR:
        raise InputError("-o: stderr is for --format markdown; give the name of a file")
    with _written_whole(file) as stream:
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
        with _written_whole(file) as stream:
            stream.writelines(f"{line}\n".encode() for line in lines())
    return count


@contextlib.contextmanager
def _written_whole(file: Path) -> Iterator[IO[bytes]]:
    """An export that fails leaves what was there. A link or a pipe is written to as it is."""
    is_special = file.is_symlink() or (file.exists() and not file.is_file())
    partial = file if is_special else file.with_name(f".{file.name}.{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(partial, "wb", 1) if file.suffix == ".gz" else partial.open("wb") as stream:
            yield cast(IO[bytes], stream)
        if not is_special:
            partial.replace(file)
    except OSError as error:
        raise InputError(
            f"{file}: cannot be written ({error.strerror}); choose another place"
        ) from error
    finally:
        if not is_special:
            with contextlib.suppress(OSError):
                partial.unlink()
