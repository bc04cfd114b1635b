"""A diff's answer as JSON, and its table as CSV."""

import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opscope.errors import InputError
from opscope.report.diffs import Diff, describe_diff
from opscope.report.plain import plain
from opscope.values.diff.outcome import Row

_FORMAT = {"format": "opscope-diff", "format_version": 1}
_ANSWER = "diff.json"
Out = str | os.PathLike[str] | None


def answer_file(path: Path) -> Path:
    return path if path.suffix.lower() == ".json" else path / _ANSWER


def is_saved_diff(path: Path) -> bool:
    """The format's name comes first, and the rest may be huge."""
    try:
        with answer_file(path).open("rb") as stream:
            return f'"{_FORMAT["format"]}"'.encode() in stream.read(200)
    except (OSError, ValueError):
        return False


def check_output(out: Out, force: bool) -> None:
    for file in _files(out):
        if file.is_dir() or (file.exists() and not force):
            fix = "choose another name" if file.is_dir() else "add --force to replace it"
            raise InputError(f"{file}: it exists already; {fix}")


def write_diff(found: Diff, out: Out) -> None:
    header = [field.name for field in dataclasses.fields(Row)]
    rows = (vars(row).values() for row in found.rows)
    write_answer(out, lambda: describe_diff(found, None), itertools.chain([header], rows))


def write_answer(
    out: Out, describe: Callable[[], dict[str, Any]], table: Iterable[Iterable[object]]
) -> None:
    for file in _files(out):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w", encoding="utf-8", errors="replace", newline="") as stream:
                if file.suffix.lower() == ".json":
                    json.dump(plain(_FORMAT | describe()), stream)
                else:
                    csv.writer(stream).writerows(map(_inert, row) for row in table)
        except OSError as error:
            raise InputError(
                f"{file}: cannot be written ({error.strerror}); choose another place"
            ) from error


def _files(out: Out) -> list[Path]:
    if out is None:
        return []
    path = Path(out)
    is_file = path.suffix.lower() in (".json", ".csv")
    return [path] if is_file else [path / _ANSWER, path / "table.csv"]


def _inert(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
