"""A diff's answer as JSON, its table as CSV, or both as a page; and reading the answer back."""

import csv
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.errors import InputError
from opscope.messages import gist, printable
from opscope.report.diffs import Diff, describe_diff
from opscope.report.plain import plain
from opscope.values.diff.outcome import Row

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

_NAME, _VERSION = "opscope-diff", 1
_FORMAT = {"format": _NAME, "format_version": _VERSION}
AGAIN = "run the diff again"
_ANSWER = "diff.json"
# Where the decimal mark is a comma, a spreadsheet starts a cell after each ";", quoted or not.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[ "]*[=+@\-\uff1d\uff0b\uff20\uff0d])')
Out = str | os.PathLike[str] | None


def answer_file(path: Path) -> Path:
    return path if path.suffix.lower() == ".json" else path / _ANSWER


def is_saved_diff(path: Path) -> bool:
    """The format's name comes first, and the rest may be huge."""
    try:
        with answer_file(path).open("rb") as stream:
            return f'"{_NAME}"'.encode() in stream.read(200)
    except (OSError, ValueError):
        return False


def read_answer(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes(), parse_int=_int64)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: cut off or damaged ({gist(error)}); {AGAIN}") from None
    if not isinstance(content, dict) or content.get("format") != _NAME:
        raise InputError(f"{file}: opscope did not write this file; give what `diff -o` saved")
    if not isinstance(version := content.get("format_version"), int):
        raise InputError(f'{file}: it is damaged, as "format_version" is no number; {AGAIN}')
    if version > _VERSION:
        raise InputError(
            f"{file}: the diff has format version {version}, and this opscope reads up to "
            f"{_VERSION}; upgrade opscope"
        )
    return content


def _int64(digits: str) -> int:
    if abs(number := int(digits)) >= 2**63:
        raise ValueError("a whole number is too large")
    return number


def check_output(out: Out, force: bool) -> None:
    for file in _files(out):
        if file.is_dir() or (file.exists() and not force):
            fix = "choose another name" if file.is_dir() else "add --force to replace it"
            raise InputError(f"{file}: it exists already; {fix}")


def write_diff(found: Diff, out: Out) -> None:
    header = [field.name for field in dataclasses.fields(Row)]
    rows = (vars(row).values() for row in found.rows)
    write_answer(out, lambda: _described(found), itertools.chain([header], rows), found._section)


def _described(found: Diff) -> dict[str, Any]:
    """The --json answer, and what a page needs besides."""
    return describe_diff(found, None) | {
        "reference": found._reference,
        "candidate": found._candidate,
        "modules": found._outcome.modules,
        "output_errors": found._outcome.output_errors,
    }


def write_answer(
    out: Out,
    describe: Callable[[], dict[str, Any]],
    table: Iterable[Iterable[object]],
    section: "Callable[[], Section]",
) -> None:
    for file in _files(out):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w", encoding="utf-8", errors="replace", newline="") as stream:
                if file.suffix.lower() == ".json":
                    json.dump(plain(_FORMAT | describe()), stream)
                elif file.suffix.lower() == ".html":
                    from opscope.report.page.document import page

                    stream.write(page([section()]))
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
    is_file = path.suffix.lower() in (".json", ".csv", ".html")
    return [path] if is_file else [path / _ANSWER, path / "table.csv"]


def _inert(cell: object) -> object:
    return _FORMULA_START.sub("'", printable(cell)) if isinstance(cell, str) else cell
