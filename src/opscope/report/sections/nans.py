"""A run of --until-nan: the origin, its tensors, and how magnitudes grew on the way."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from opscope.report import text
from opscope.report.nans import loading_code, render_origin, render_outcome, tensor_label
from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Series, Table
from opscope.report.sections.grids import grid_of
from opscope.report.sections.value_charts import of_phase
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
    if len(outcome.growth_rounds) > 1 and outcome.growth:
        rounds = outcome.growth_rounds
        yield Chart(
            title="Growth by round",
            note="The op at fault, and the kernels whose results grew fastest.",
            x=Axis("round", "count"),
            y=_PEAK,
            series=[
                Series(f"{trend.role}s of {trend.op}", rounds, trend.peaks, names=trend.op)
                for trend in outcome.growth
            ],
            is_wide=True,
        )
    for phase, noun in (("forward", "Values"), ("backward", "Gradients")):
        if len(table := of_phase(peaks, phase)):
            grid = grid_of(table, pc.unique(table["path"]).to_pylist(), "round", "output_peak")
            note = "The most that any kernel of the layer wrote. Only some earlier rounds are kept."
            # To scale, the last rounds of a long run would be too narrow to see.
            heat = grid.heat(f"{noun} by layer and round", _PEAK, note)
            yield replace(heat, x=Axis("round", "text"))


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
