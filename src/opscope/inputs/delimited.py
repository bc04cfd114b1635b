"""CSV, TSV and their relatives, as spreadsheets save them and people type them."""

from collections.abc import Sequence
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.columns import Table
from opscope.inputs.header import find_layout
from opscope.inputs.limits import MAX_COLUMNS, MAX_ROWS, TOO_LONG
from opscope.inputs.rows import Row, split_rows
from opscope.inputs.words import fold, shown, tidy
from opscope.messages import counted


def delimited_table(file: Path, text: str, expected: Sequence[str]) -> Table:
    if text.count("\n") > MAX_ROWS + 1:
        raise InputError(f"{file}: {TOO_LONG}")
    layout = find_layout(file, text, expected)
    body = text.split("\n", layout.first_line - 1)[-1]
    rows = split_rows(file, body, layout.first_line, layout.separator)
    first = rows[0].cells
    if len(first) > MAX_COLUMNS:
        raise InputError(
            f"{file}:{layout.first_line}: {len(first):,} columns are over the limit of "
            f"{MAX_COLUMNS:,}; keep those that you need"
        )
    names = [tidy(cell) if layout.has_header else "" for cell in first]
    if layout.has_header:
        # Files that were joined with `cat` repeat their header. A lone word may well be data.
        rows = [row for row in rows[1:] if len(first) == 1 or row.cells != first]
    # Spreadsheets pad rows with empty cells. A column with neither name nor values is none.
    indexes = [
        index
        for index, name in enumerate(names)
        if name or any(row.cells[index] for row in rows if index < len(row.cells))
    ]
    for row in rows:
        _check_width(file, row, indexes[-1] + 1, layout.separator)
    if len(indexes) > 1 and len(rows) > 2:
        _refuse_totals(file, rows[-1])
    columns = [names[index] or f"column {index + 1}" for index in indexes]

    def load(column: str) -> list[object]:
        index = indexes[columns.index(column)]
        return [row.cells[index] for row in rows]

    return Table(file, columns, [row.line for row in rows], load)


def _check_width(file: Path, row: Row, width: int, separator: str) -> None:
    if len(row.cells) < width:
        fix = "add the missing cells, or remove the row"
    elif any(row.cells[width:]):
        fix = f"put double quotes around a cell that holds {shown(separator)}"
    else:
        return
    raise InputError(
        f"{file}:{row.line}: {shown(separator.join(row.cells))} has "
        f"{counted(len(row.cells), 'cell')}, but the table has {counted(width, 'column')}; {fix}"
    )


def _refuse_totals(file: Path, last: Row) -> None:
    label = next(filter(None, last.cells))
    if fold(label).rstrip(":") in ("total", "totals", "grandtotal"):
        raise InputError(
            f"{file}:{last.line}: {shown(label)} looks like a row of totals; "
            "remove it or, if it is data, move it up"
        )
