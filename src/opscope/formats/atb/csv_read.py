"""Reads statistic.csv, as ATB wrote it or as a spreadsheet saved it again."""

import contextlib
import math
import re
from pathlib import Path
from typing import NamedTuple

from opscope.errors import InputError
from opscope.formats.atb.csv_write import COLUMNS, MISSING
from opscope.formats.atb.dtypes import BY_ATB_NAME, BY_NAME, UNDEFINED, Dtype
from opscope.formats.atb.layout import OP_ID, Row, Slot
from opscope.formats.statistics import finite_statistics
from opscope.inputs.numbers import readings
from opscope.inputs.table import Table, read_table
from opscope.inputs.words import shown

_WHOLE = r"([0-9]{1,18})(?:[.,]0*)?"
_SHAPE = rf"(?:[0-9]{{1,18}}\s*[x\N{{MULTIPLICATION SIGN}}]\s*){{0,63}}{_WHOLE}|"
# A spreadsheet takes -inf for a formula.
_SAVED_AS = {"#name?": "-inf", "=-inf": "-inf"}


class CsvRow(NamedTuple):
    dtype: Dtype
    shape: list[int]
    has_file: bool
    statistics: Row  # columns of our `tensors`


def read_csv(file: Path) -> dict[Slot, CsvRow]:
    """Read every row. Its Tensor Path, which is stale once a dump is moved, is never followed."""
    table = read_table(file, expected=COLUMNS)
    names, ids = table.texts("Op Name"), _matching(table, "Op Id", OP_ID.pattern, "2_0")
    sides = _matching(table, "Input/Output", "input|output", "input or output")
    numbers = _matching(table, "Index", _WHOLE, "0")
    shapes = _matching(table, "Shape", _SHAPE, "36x128")
    dtypes, paths = table.texts("Dtype"), table.texts("Tensor Path")
    values = list(zip(*(_numbers(table, c) for c in ("Max", "Min", "Mean", "Norm")), strict=True))

    rows = {}
    for row, (name, id) in enumerate(zip(names, ids, strict=True)):
        if name.count("/") != id.count("_"):
            raise InputError(
                f"{table.place(row)}: Op Name {shown(name)} and Op Id {shown(id)} differ in depth; "
                "give a name for each number"
            )
        folder = "/".join(map("_".join, zip(id.split("_"), name.split("/"), strict=True)))
        dtype = dtypes[row].lower()
        rows[Slot(folder, sides[row], _whole_numbers(numbers[row])[0])] = CsvRow(
            dtype=BY_ATB_NAME.get(dtype) or BY_NAME.get(dtype, UNDEFINED),
            shape=_whole_numbers(shapes[row]),
            has_file=paths[row].upper() not in (MISSING, ""),
            statistics=_finite_statistics(*values[row]),
        )
    return rows


def _matching(table: Table, column: str, pattern: str, example: str) -> list[str]:
    texts, compiled = [text.lower() for text in table.texts(column)], re.compile(pattern)
    for row, text in enumerate(texts):
        if not compiled.fullmatch(text):
            raise InputError(f'{table.place(row)}: "{column}" is {shown(text)}; write {example}')
    return texts


def _whole_numbers(text: str) -> list[int]:
    return list(map(int, re.findall(_WHOLE, text)))


def _numbers(table: Table, column: str) -> list[float | None]:
    cells = (text.lower() for text in table.texts(column))
    texts = ["" if cell in ("n/a", "#n/a") else _SAVED_AS.get(cell, cell) for cell in cells]
    with contextlib.suppress(ValueError):
        return [float(text) if text else None for text in texts]

    found = [readings(text) for text in texts]
    # A cell such as 1,234 has two readings. Its comma is decimal unless another cell has a point.
    mark = "." if any(list(cell) == ["."] for cell in found) else ","
    for row, cell in enumerate(found):
        if texts[row] and mark not in cell:
            raise InputError(
                f'{table.place(row)}: "{column}" is {shown(texts[row])}; write a number or N/A'
            )
    return [cell.get(mark) for cell in found]


def _finite_statistics(
    largest: float | None, smallest: float | None, mean: float | None, norm: float | None
) -> Row:
    """Keep what ATB's statistics, in which Inf and NaN take part, say of the finite values."""
    if norm is None:
        return {}
    if largest is not None and smallest is not None and largest < smallest:
        largest = smallest = None  # ATB's starting values: every element was NaN.
    return finite_statistics(largest, smallest, mean, norm, has_nan=math.isnan(norm))
