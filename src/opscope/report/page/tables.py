"""A table, ready for its template."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opscope.messages import printable, size_text
from opscope.report.page.cards import Cell, Column, Row, Table, Unit


@dataclass(frozen=True)
class DrawnCell:
    text: str
    is_number: bool
    # What it sorts by, and the length of its bar in percent.
    value: float | None = None
    bar: int | None = None


@dataclass(frozen=True)
class DrawnRow:
    row: Row
    cells: list[DrawnCell]
    has_children: bool
    is_open: bool
    is_shown: bool


def drawn_rows(table: Table, most_rows: int) -> list[DrawnRow]:
    rows = _fitted(table.rows, most_rows)
    peaks = [_peak(rows, i) if column.has_bars else 0 for i, column in enumerate(table.columns)]
    opened = _above_bad_rows(rows)
    if sum(row.depth == 0 for row in rows) == 1:
        opened.add(0)
    drawn: list[DrawnRow] = []
    closed_at: int | None = None
    for index, row in enumerate(rows):
        is_shown = closed_at is None or row.depth <= closed_at
        if is_shown:
            closed_at = None if index in opened else row.depth
        cells = [_cell(*parts) for parts in zip(row.cells, table.columns, peaks, strict=True)]
        has_children = index + 1 < len(rows) and rows[index + 1].depth > row.depth
        drawn.append(DrawnRow(row, cells, has_children, index in opened, is_shown))
    return drawn


def _fitted(rows: Sequence[Row], most_rows: int) -> list[Row]:
    """Keep whole levels from the top while they fit, and whatever leads to a bad row."""
    if len(rows) <= most_rows:
        return list(rows)
    bad = {index for index, row in enumerate(rows) if row.tone == "bad"}
    needed = set(sorted(bad | _above_bad_rows(rows))[: most_rows // 2])
    room: dict[int, int] = {}
    for depth, count in sorted(Counter(row.depth for row in rows).items()):
        room[depth] = min(count, max(0, most_rows - sum(room.values())))
    kept = []
    for index, row in enumerate(rows):
        room[row.depth] -= 1
        if room[row.depth] >= 0 or index in needed:
            kept.append(row)
    return kept


def _above_bad_rows(rows: Sequence[Row]) -> set[int]:
    above: list[int] = []
    found: set[int] = set()
    for index, row in enumerate(rows):
        while above and rows[above[-1]].depth >= row.depth:
            above.pop()
        if row.tone == "bad":
            found.update(above)
        above.append(index)
    return found


def _peak(rows: Sequence[Row], column: int) -> float:
    cells = (row.cells[column] for row in rows)
    sizes = (abs(cell) for cell in cells if cell is not None and not isinstance(cell, str))
    return max(filter(math.isfinite, sizes), default=0)


def _cell(cell: Cell, column: Column, peak: float) -> DrawnCell:
    is_number = column.unit not in ("text", "name")
    if cell is None or isinstance(cell, str):
        return DrawnCell("-" if cell is None else printable(cell), is_number)
    if not math.isfinite(cell):
        return DrawnCell(str(cell), is_number)
    text = _FORMATS.get(column.unit, _number_text)(cell)
    return DrawnCell(text, is_number, cell, round(abs(cell) / peak * 100) if peak else None)


def duration_text(duration_ns: float) -> str:
    for unit in ("ns", "µs", "ms"):
        if abs(duration_ns) < 999.5:
            return f"{duration_ns:.3g} {unit}"
        duration_ns /= 1000
    return f"{duration_ns:.3g} s" if abs(duration_ns) < 999.5 else f"{duration_ns:,.0f} s"


def _number_text(number: float) -> str:
    return f"{number:,.0f}" if 9999.5 <= abs(number) < 1e6 else f"{number:.4g}"


def _share_text(share: float) -> str:
    return f"{share:.1%}" if abs(share) >= 0.01 else f"{100 * share:.2g}%"


_FORMATS: dict[Unit, Callable[[float], str]] = {
    "count": "{:,.0f}".format,
    "share": _share_text,
    "ratio": lambda ratio: f"{ratio:,.0f}x" if ratio >= 99.95 else f"{ratio:.3g}x",
    "ns": duration_text,
    "bytes": size_text,
    "bytes/s": lambda rate: f"{size_text(rate)}/s",
    "flop/s": lambda rate: f"{size_text(rate).removesuffix('B')}FLOP/s",
}
