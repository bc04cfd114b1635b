"""A run of --until-nan: the origin, its tensors, and how magnitudes grew on the way."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from opscope.ops.identity import Namer
from opscope.report import text
from opscope.report.nans import loading_code, render_origin, render_outcome, tensor_label
from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Series, Table
from opscope.report.sections.grids import grid_of
from opscope.report.sections.value_charts import NOUNS, of_phase
from opscope.values.nan.origin import Origin
from opscope.values.nan.outcome import Outcome

_PEAK = Axis("largest finite magnitude", is_log=True)
_COLUMNS = (
    *(Column(title, "text") for title in ("tensor", "shape", "dtype")),
    *(Column("min"), Column("max"), Column("NaN", "count"), Column("Inf", "count")),
)


def nan_remarks(outcome: Outcome, run: str) -> list[Remark]:
    if (origin := outcome.origin) is None:
        return [Remark(render_outcome(outcome)[0], tone="good" if outcome.is_complete else "warn")]
    headline, *details = (line.strip() for line in render_origin(origin))
    look = text.command("show", run, "--only", origin.name) if origin.tensors else None
    remarks = [
        Remark(f"{headline}.", look, origin.name, "bad"),
        Remark(f"Where: {'; '.join(details)}."),
    ]
    if outcome.others:
        remarks.append(Remark(f"Other ranks: {', '.join(outcome.others[:8])}."))
    if origin.tensors:
        remarks.append(Remark("To load its inputs in Python:", loading_code(origin, run)))
    return remarks


def nan_cards(outcome: Outcome, peaks: pa.Table) -> Iterator[Card]:
    if outcome.origin and outcome.origin.tensors:
        yield _tensors(outcome.origin)
    if outcome.origin and outcome.growth and len(outcome.growth_rounds) > 1:
        yield _growth(outcome, outcome.origin)
    for phase, noun in NOUNS.items():
        if len(table := of_phase(peaks, phase)):
            grid = grid_of(table, pc.unique(table["path"]).to_pylist(), "round", "output_peak")
            note = "The most that any kernel of the layer wrote. Only some earlier rounds are kept."
            # To scale, the last rounds of a long run would be too narrow to see.
            heat = grid.heat(f"{noun} by layer and round", _PEAK, note)
            yield replace(heat, x=Axis("round", "text"))


def _growth(outcome: Outcome, origin: Origin) -> Chart:
    op = origin.op._replace(round=0, rank=0)
    own, rounds = Namer([op]).name(op), outcome.growth_rounds
    return Chart(
        title="Growth by round",
        note=f"The inputs and outputs of {own}, and the kernels whose results grew fastest.",
        x=Axis("round", "count"),
        y=_PEAK,
        series=[
            Series(f"its {t.role}s" if t.op == own else t.op, rounds, t.peaks, names=t.op)
            for t in outcome.growth
        ],
        is_wide=True,
    )


def _tensors(origin: Origin) -> Table:
    rows = [
        Row(
            [tensor_label(row), text.shape(row["shape"])]
            + [row[name] for name in ("dtype", "min", "max", "nan_count", "inf_count")],
            tone="bad" if row["nan_count"] or row["inf_count"] else None,
        )
        for row in origin.tensors
    ]
    return Table(title=f"The tensors of {origin.name}", columns=_COLUMNS, rows=rows)
