"""An inspection, as text for a terminal."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscope.messages import counted, printable, size_text
from opscope.report import text
from opscope.report.inspection import (
    Finding,
    Inspection,
    Row,
    bound,
    non_finite_counts,
    percent,
    times,
    waiting_share,
    walk,
)
from opscope.store.folder import REPORT

_WIDTH = 100
# Unless a limit is given: of the layers alone, and once they are opened.
_LAYER_ROWS, _OPENED_ROWS = 20, 60


class _Column(NamedTuple):
    title: str
    of: Callable[[Row], Any]
    written: Callable[[Any], str]
    # If not, it is left out while it is empty.
    is_always: bool = True


def _milliseconds(duration_ns: float) -> str:
    return f"{duration_ns / 1e6:z,.{2 if abs(duration_ns) < 1e8 else 0}f}"


_COLUMNS = (
    _Column("min", lambda row: row.min, bound),
    _Column("max", lambda row: row.max, bound),
    _Column("NaN/Inf", non_finite_counts, str, is_always=False),
    _Column("outlier", lambda row: row.outlier_ratio, times),
    _Column("ms", lambda row: row.duration_ns, _milliseconds),
    _Column("share", lambda row: row.share, percent),
    _Column("wait", waiting_share, "{:.0%}".format),
    _Column("back ms", lambda row: row.backward_ns, _milliseconds, is_always=False),
    _Column("INT8~", lambda row: row.int8_error, percent),
    _Column("FP8~", lambda row: row.fp8_error, percent),
    _Column("saves ms", lambda row: row.int8_saved_ns, _milliseconds),
    _Column("sends*", lambda row: row.sent_bytes, size_text, is_always=False),
)


def render_inspection(inspection: Inspection, rows: Sequence[Row], limit: int | None) -> list[str]:
    """`rows` are shown with all their parts. A limit of 0 is none."""
    lines = [inspection.title, "", *_findings(inspection.findings)]
    return [*map(printable, lines), *render_rows(inspection, rows, limit)]


def render_rows(inspection: Inspection, rows: Sequence[Row], limit: int | None) -> list[str]:
    if not rows:
        return ["No layer ran.", printable(f"Run: {text.short_path(inspection.folder)}")]
    flat = list(walk(rows))
    is_opened = any(row.level != "layer" for _, row in flat)
    limit = (_OPENED_ROWS if is_opened else _LAYER_ROWS) if limit is None else limit or len(flat)
    kept = set(range(limit)) if is_opened else _notable(rows, inspection.findings, limit)
    columns = [c for c in _COLUMNS if c.is_always or any(c.of(r) is not None for _, r in flat)]
    cells = [
        [label, *("-" if (v := c.of(row)) is None else c.written(v) for c in columns)]
        for label, (_, row) in zip(_labels(rows), flat, strict=True)
    ]
    body: list[list[str]] = []
    for is_kept, group in itertools.groupby(range(len(flat)), kept.__contains__):
        run = [cells[number] for number in group]
        body += (
            run if is_kept or len(run) == 1 else [[f"({len(run):,} more)", *[""] * len(columns)]]
        )
    table = text.table(["layer", *(column.title for column in columns)], body, left_columns=1)
    return [*table, "", *map(printable, _foot(inspection, is_cut=len(body) < len(flat)))]


def _findings(findings: Sequence[Finding]) -> list[str]:
    lines = []
    for number, finding in enumerate(findings, 1):
        # Names are there to be pasted, so none is broken.
        lines += textwrap.wrap(
            f"{number}. {printable(finding.text)}",
            _WIDTH,
            subsequent_indent="   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines.append(f"     {finding.command}")
    return [*lines, ""] if lines else []


def _labels(rows: Sequence[Row], holder: str = "", depth: int = 0) -> list[str]:
    """A part is named by what follows the name of its holder."""
    labels = []
    for row in rows:
        labels.append("  " * depth + row.name.removeprefix(holder if holder != "." else ""))
        labels += _labels(row.parts, row.name, depth + 1)
    return labels


def _notable(layers: Sequence[Row], findings: Sequence[Finding], limit: int) -> set[int]:
    """Choose those that findings name, then the ends of each stack, then the rest from the top."""
    names = [f"{finding.name}." for finding in findings if finding.name]

    def rank(number: int) -> tuple[bool, bool, int]:
        layer, around = layers[number], layers[max(number - 1, 0) : number + 2]
        is_inside = len(around) == 3 and all(other.type == layer.type for other in around)
        return not any(name.startswith(f"{layer.name}.") for name in names), is_inside, number

    return set(sorted(range(len(layers)), key=rank)[:limit])


def _foot(inspection: Inspection, is_cut: bool) -> list[str]:
    marks = "~ emulated error" + ("; * predicted for a step" if inspection.layout else "")
    lines = [f"{marks}; the rest is measured. outlier: peak/median. saves: by INT8."]
    if inspection.rounds > 1:
        lines.append(f"Values cover {counted(inspection.rounds, 'round')}.")
    if is_cut:
        lines.append("--limit 0 shows every row.")
    page = text.short_path(inspection.folder / REPORT)
    return [lines[0], " ".join([*lines[1:], f"Report: {page}"])]
