"""An inspection: its findings, its table, and charts by depth."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opscope.report.inspection import Inspection, Row, Topic, non_finite_counts, waiting_share, walk
from opscope.report.page import cards
from opscope.report.page.cards import Card, Column, Remark, Section, Table, Tone
from opscope.report.page.tables import duration_text
from opscope.report.sections.inspection_charts import charts_of
from opscope.report.text import shape

_TONES: dict[Topic, Tone] = {"nan": "bad", "outliers": "warn", "waiting": "warn", "values": "good"}
_WORST = "Of a layer or a module with parts: the worst in it."
_ERROR = f"Emulated: the relative error of a GEMM's output, with exact inputs. {_WORST}"


_COLUMNS: list[tuple[Column, Callable[[Row], Any]]] = [
    (Column("Output", "text"), lambda row: row.dtype and f"{shape(row.shape)} {row.dtype}"),
    (Column("Min", help="Measured: of the first output's finite values."), lambda row: row.min),
    (Column("Max", help="Measured: of the first output's finite values."), lambda row: row.max),
    (Column("NaN/Inf", "text"), non_finite_counts),
    (
        Column("Outlier", "ratio", f"Measured: the peak over the median magnitude. {_WORST}", True),
        lambda row: row.outlier_ratio,
    ),
    (Column("Time", "ns", "Measured: in one call, forward.", True), lambda row: row.duration_ns),
    (Column("Share", "share", "Of the whole call."), lambda row: row.share),
    (
        Column("Waiting", "share", "Measured: threads that woke up, or stood at barriers."),
        waiting_share,
    ),
    (Column("Backward", "ns", "Measured: its kernels' time.", True), lambda row: row.backward_ns),
    (Column("INT8 error~", "share", _ERROR, True), lambda row: row.int8_error),
    (Column("FP8 error~", "share", _ERROR, True), lambda row: row.fp8_error),
    (
        Column("INT8 saves", "ns", "Measured, op by op. Negative where INT8 is slower.", True),
        lambda row: row.int8_saved_ns,
    ),
    (
        Column("Sends*", "bytes", "Predicted: full buffers, per rank and step.", True),
        lambda row: row.sent_bytes,
    ),
]
_OPTIONAL = ("NaN/Inf", "Backward", "Sends*")


def inspection_section(inspection: Inspection) -> Section:
    facts = {
        "Layers": f"{len(inspection.layers):,}",
        "A call": inspection.duration_ns and duration_text(inspection.duration_ns),
        "Rounds of values": inspection.rounds > 1 and f"{inspection.rounds:,}",
        "Layout": inspection.layout,
    }
    return Section(
        kind="inspection",
        title=inspection.title,
        remarks=[
            Remark(f.text, f.command, f.name, _TONES.get(f.topic)) for f in inspection.findings
        ],
        facts=[(label, str(value)) for label, value in facts.items() if value],
        cards=_cards(inspection),
        notices=inspection.notices,
    )


def _cards(inspection: Inspection) -> Iterator[Card]:
    if inspection.layers:
        yield _table(inspection)
        yield from charts_of(inspection)


def _table(inspection: Inspection) -> Table:
    flat = list(walk(inspection.layers))
    columns = [
        (column, of)
        for column, of in _COLUMNS
        if column.title not in _OPTIONAL or any(of(row) is not None for _, row in flat)
    ]
    alarms = (f for f in reversed(inspection.findings) if f.topic in ("nan", "outliers"))
    flagged = {f.name: _TONES[f.topic] for f in alarms if f.name}
    holders: list[str] = []
    rows = []
    for depth, row in flat:
        holders[depth:] = [row.name]
        cells = [_label(holders), *(of(row) for _, of in columns)]
        rows.append(cards.Row(cells, row.name, depth, _tone(row, flagged)))
    predicted = ", * is predicted" if inspection.layout else ""
    return Table(
        title="Layers",
        note=f"A row opens into its modules and kernels. ~ is emulated{predicted}, and the rest is "
        "measured. Hover over a heading for its meaning.",
        columns=[Column("Layer", "name"), *(column for column, _ in columns)],
        rows=rows,
    )


def _label(holders: Sequence[str]) -> str:
    name = holders[-1]
    return name.removeprefix(holders[-2]).lstrip("./") if len(holders) > 1 else name


def _tone(row: Row, flagged: dict[str, Tone]) -> Tone | None:
    if row.kernel is not None:
        return "muted"
    # A warning does not open the rows above it, so they carry it too.
    inside = (tone for name, tone in flagged.items() if name.startswith(f"{row.name}."))
    return flagged.get(row.name) or ("warn" if "warn" in inside else None)
