"""Numbers and tables as plain text. Nothing is cut short: names are there to be pasted."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from opscope.messages import printable, shell_line


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left_columns: int) -> list[str]:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (
            cell + gap if column < left_columns else gap + cell
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        return "  ".join(padded).rstrip()

    return [line(cells[0]), line(["-" * width for width in widths]), *map(line, cells[1:])]


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def shape(sizes: Sequence[int] | None) -> str:
    return "-" if sizes is None else "x".join(map(str, sizes)) or "scalar"


def non_finite(nan_count: int | None, inf_count: int | None) -> str:
    return "-" if nan_count is None else f"{nan_count}/{inf_count}"


def duration(duration_ns: float) -> str:
    return f"{duration_ns / 1e6:,.2f} ms"


def short_path(path: Path) -> str:
    text = os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
    return f"./{text}" if text.startswith("-") else text  # or a command would take it for a flag


def command(*words: str) -> str:
    return shell_line("opscope", *words)


def next_command(*words: str) -> str:
    return f"Next: {command(*words)}"
