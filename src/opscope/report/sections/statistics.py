"""A run under rules: each layer's statistics, how they moved, and where values underflowed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from opscope.ops.identity import path_name
from opscope.precision.history import Series, Totals, series_of
from opscope.report.page import cards
from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Table, Tone
from opscope.report.rules import headline, remark_on
from opscope.report.sections.grids import Grid, grid_of, spans_decades
from opscope.report.text import command, short_path

_MOST_CHARTS, _MOST_MAPS = 12, 6
_UNDERFLOWS, _NOTABLE_PERCENT = "underflows%", 1
# One scale for every map, so that a colour means the same in each.
_LOST, _LOST_ENDS = Axis("values that became zero", "share", is_log=True), (1e-4, 1.0)
# Those that say most come first, if not all can be drawn. Users' own come before these.
_BY_WORTH = ["cur_amax", "l2_norm", "overflows%", "mse", "std", "dynamic_range", "max", "min"]
_BY_WORTH += ["mean", "l1_norm", "scale_inv_max", "scale_inv_min"]
_COLUMNS = (
    Column("layer", "name"),
    *(Column(title, "text") for title in ("tensor", "statistic")),
    Column("steps", "count"),
    *(Column(title) for title in ("first", "last", "min", "max")),
    Column("not finite from", "count", "The first step at which it was NaN or Inf"),
)


def statistics_remarks(totals: Totals, table: pa.Table) -> Iterator[Remark]:
    yield Remark(headline(totals))
    for series in totals.remarkable:
        name, is_broken = path_name(series.path), series.first_non_finite_step is not None
        look = command("show", short_path(totals.folder), "--only", name)
        tone: Tone | None = "warn" if series.max >= _NOTABLE_PERCENT else None
        yield Remark(f"{remark_on(series)}.", look, name, "bad" if is_broken else tone)
    if totals.layers and not any(_UNDERFLOWS in s for s in pc.unique(table["stat"]).to_pylist()):
        # Without a cast in use, only what a recipe would do can be logged.
        stat = _UNDERFLOWS if totals.gemms == "emulated" else f"fp8_current_scaling_{_UNDERFLOWS}"
        yield Remark(
            "No underflow was logged. For its heat map, add this section to the rules file:",
            "underflow: {enabled: true, layers: {layer_types: [all]}, transformer_engine: "
            f"{{LogFp8TensorStats: {{enabled: true, stats: [{stat}], "
            "tensors: [activation, weight, gradient]}}}",
        )


def statistics_cards(table: pa.Table) -> Iterator[Card]:
    if not (series := series_of(table)):
        return
    paths = list(dict.fromkeys(each.path for each in series))
    kinds = list(dict.fromkeys((each.tensor, each.stat) for each in series))
    broken = {(s.tensor, s.stat) for s in series if s.first_non_finite_step is not None}
    maps = [kind for kind in kinds if _UNDERFLOWS in kind[1]][:_MOST_MAPS]
    others = [kind for kind in kinds if kind not in maps]
    charts = sorted(others, key=lambda kind: (_worth(kind[1]), kind not in broken))[:_MOST_CHARTS]
    yield _table(series, len(others) - len(charts))

    def grid(tensor: str, stat: str) -> Grid:
        rows = table.filter(
            pc.and_(pc.equal(table["tensor"], tensor), pc.equal(table["stat"], stat))
        )
        found = grid_of(rows, paths, "step", "value")
        is_by_rank = pc.count_distinct(rows["rank"]).as_py() > 1
        return replace(found, note=found.note + " Of the ranks, the extreme is drawn." * is_by_rank)

    for tensor, stat in maps:
        percents = grid(tensor, stat)
        shares = replace(percents, values=percents.values / 100)
        recipe = stat.replace(_UNDERFLOWS, "").strip("_").replace("__", ", ")
        title = f"Underflow of the {tensor}" + f" ({recipe})" * bool(recipe)
        heat = shares.heat(title, _LOST, "A heat map by layer and step.")
        yield replace(heat, ends=_LOST_ENDS)
    for kind in charts:
        yield _over_steps(grid(*kind), [s for s in series if (s.tensor, s.stat) == kind])


def _worth(stat: str) -> int:
    return next((place for place, known in enumerate(_BY_WORTH) if stat.endswith(known)), -1)


def _table(series: Sequence[Series], undrawn: int) -> Table:
    by_layer: dict[str, list[Series]] = {}
    for each in series:
        by_layer.setdefault(path_name(each.path), []).append(each)
    rows = []
    for name, logged in by_layer.items():
        lead = max(logged, key=_urgency)
        for s in [lead, *(other for other in logged if other is not lead)]:
            label = name + ("" if s.rank is None else f"@rank={s.rank}")
            numbers = s.steps, s.first, s.last, s.min, s.max, s.first_non_finite_step
            cells = [label, s.tensor, s.stat, *numbers]
            tone: Tone | None = None if s.first_non_finite_step is None else "warn"
            rows.append(Row(cells, name, int(s is not lead), tone))
    note = "Each layer shows its most telling statistic, and opens into any others."
    note += f" {undrawn:,} kinds of statistic have no chart." if undrawn else ""
    table = Table(title="Statistics by layer", note=note, columns=_COLUMNS, rows=rows)
    return table.without_empty_columns()


def _urgency(series: Series) -> tuple[bool, float, int]:
    lost = series.max if "flows%" in series.stat else 0
    return series.first_non_finite_step is not None, lost, -_worth(series.stat)


def _over_steps(grid: Grid, series: Sequence[Series]) -> Chart:
    lines, note = grid.lines()
    broken = [
        (s.first_non_finite_step, s.path) for s in series if s.first_non_finite_step is not None
    ]
    if broken:
        step, path = min(broken, key=lambda each: each[0])
        top = max((y for line in lines for y in line.y if isinstance(y, float)), default=0)
        lines.append(cards.Series("first NaN or Inf", [step], [top], "star", [path_name(path)]))
    return Chart(
        title=f"{series[0].stat} of the {series[0].tensor}, by step",
        note=f"A line for each layer. {note}".strip(),
        x=Axis("step", "count"),
        y=Axis(series[0].stat, is_log=spans_decades(grid.values)),
        series=lines,
    )
