"""Splitting delimited text into rows, with or without CSV's quoting."""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opscope.errors import InputError

# Stands in as the separator of a file with one column. No text that was read holds it.
NO_SEPARATOR = "\0"


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def sample_rows(lines: list[tuple[int, str]], separator: str) -> list[Row]:
    """Split the numbered first lines of a file under a separator that is only a guess."""
    rows: list[Row] = []
    texts = [text[: csv.field_size_limit()] for _, text in lines]
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    start = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            rows.append(_row(lines[start][0], cells))
            start = reader.line_num
    if len(rows) == start:
        # No cell spans lines. Split each alone, so that a stray quote hides none after it.
        readers = (csv.reader([t], delimiter=separator, skipinitialspace=True) for t in texts)
        rows = [_row(line, next(each)) for (line, _), each in zip(lines, readers, strict=True)]
    return [row for row in rows if row.filled]


def _row(line: int, cells: list[str]) -> Row:
    # The cells of a long table repeat, and would take most of its memory.
    return Row(line, [sys.intern(cell.strip()) for cell in cells])


def split_rows(file: Path, text: str, first_line: int, separator: str) -> list[Row]:
    """Return the rows that are not blank, reading quotes as CSV does if the whole text allows."""
    plain = [
        row
        for line, content in enumerate(text.split("\n"), first_line)
        if any((row := _row(line, content.split(separator))).cells)
    ]
    if '"' not in text:
        return plain
    plain_fits = all(len(row.cells) == len(plain[0].cells) for row in plain)
    may_be_plain = plain_fits and not all(re.fullmatch('(".*")?', cell) for cell in plain[0].cells)
    try:
        quoted = list(_quoted_rows(file, _close_up(text, separator), first_line, separator))
    except InputError:
        # NLP data sets quote nothing, and their sentences open quotes that they never close.
        if may_be_plain:
            return plain
        raise
    # Two such quotes can also pair up by chance, and swallow the rows between them.
    is_tsv = separator == "\t" or file.suffix.lower() == ".tsv"
    return plain if is_tsv and may_be_plain and len(quoted) < len(plain) else quoted


def _close_up(text: str, separator: str) -> str:
    """Remove spaces after closing quotes, which the csv module refuses in strict mode."""
    edge = re.escape(separator)
    if not re.search(f'" +(?:{edge}|$)', text, flags=re.MULTILINE):
        return text
    cell = rf'((?:^|{edge}) *+"(?:[^"]++|"")*+") *+(?={edge}|$)'
    return re.sub(cell, r"\1", text, flags=re.MULTILINE)


def _quoted_rows(file: Path, text: str, first_line: int, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if (row := _row(line, cells)).filled:
                yield row
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file}:{line}: a cell runs past the limit of {csv.field_size_limit():,} "
                "characters; close its quote, or save the table as JSON Lines"
            ) from None
        raise InputError(
            f"{file}:{line}: a quote opens a cell but does not close at its end; "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None
