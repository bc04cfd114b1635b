"""Where two runs under rules drifted apart."""

from collections.abc import Iterator, Sequence
from typing import Literal

from opscope.ops.identity import path_name
from opscope.precision.drift import Drift, Gap
from opscope.report.drifts import DriftDiff, headline, hint
from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Section, Series, Table
from opscope.report.text import command, short_path

_MOST_POINTS = 1000
_COLUMNS = (
    Column("layer", "name"),
    *(Column(title, "text") for title in ("tensor", "statistic")),
    Column("step", "count"),
    *(Column(title) for title in ("reference", "candidate")),
    Column("gap", "share", "As a share of the statistic's size"),
)


def drift_section(found: DriftDiff) -> Section:
    drift, candidate = found.drift, short_path(found.candidate)
    remark = Remark(f"{headline(drift)}.", tone="good")
    if drift.onset is not None:
        name, said = path_name(drift.onset.path), " ".join([remark.text, *hint(drift.onset)])
        remark = Remark(said, command("show", candidate, "--only", name), name, "bad")
    return Section(
        kind="diff",
        title=f"{short_path(found.reference)} against {candidate}",
        remarks=[remark],
        facts=[("Compared", f"{drift.compared:,} values"), ("Steps", f"{drift.steps:,}")],
        cards=_cards(drift) if drift.by_layer else (),
        notices=drift.notices,
    )


def _cards(drift: Drift) -> Iterator[Card]:
    rows = [_row(gap, is_first=not index) for index, gap in enumerate(drift.by_layer)]
    note = "Each layer's first gap, in the order in which they opened."
    yield Table(title="The first layers to drift", note=note, columns=_COLUMNS, rows=rows)

    width = max(1, -(-len(drift.by_step) // _MOST_POINTS))
    groups = (drift.by_step[at : at + width] for at in range(0, len(drift.by_step), width))
    widest = [max(group, key=lambda gap: gap.difference) for group in groups]
    yield Chart(
        title="The widest gap, by step",
        note="From the first gap on. One that is not finite is left out."
        + (f" Aggregated: each point is the widest of {width:,} steps." if width > 1 else ""),
        x=Axis("step", "count"),
        y=Axis("gap", is_log=True),
        series=[
            _series("widest gap", widest, "line"),
            _series("first", drift.by_layer[:1], "star"),
        ],
    )


def _row(gap: Gap, is_first: bool) -> Row:
    name = path_name(gap.path)
    label = name if gap.rank is None else f"{name}@rank={gap.rank}"
    # With a table's usual four digits, the two would often look alike.
    values = f"{gap.reference:.7g}", f"{gap.candidate:.7g}"
    cells = label, gap.tensor, gap.stat, gap.step, *values, gap.difference
    return Row(cells, name, tone="bad" if is_first else None)


def _series(label: str, gaps: Sequence[Gap], mark: Literal["line", "star"]) -> Series:
    steps, sizes = [gap.step for gap in gaps], [gap.difference for gap in gaps]
    names, tips = [path_name(g.path) for g in gaps], [f"{g.tensor} {g.stat}" for g in gaps]
    return Series(label, steps, sizes, mark, names, tips)
