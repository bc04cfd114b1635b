"""A plan: the layouts that fit, fastest first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Section, Series, Table
from opscope.report.plans import CHOICES, verdict
from opscope.report.predictions import Data, layout_text
from opscope.report.sections.comm.predictions import command_of, memory_chart
from opscope.report.sections.origin import origin_facts

_MOST_BARS = 20


def plan_section(path: str, manifest: Mapping[str, Any]) -> Section:
    data = manifest["plan"]
    text = " ".join(f"{line.removesuffix('.')}." for line in verdict(data))
    return Section(
        kind="plan",
        title=path,
        facts=origin_facts(manifest),
        remarks=[Remark(text, command_of(data), tone="good" if data["layouts"] else "bad")],
        cards=list(_cards(data)) if data["layouts"] else [memory_chart(data["smallest"])],
    )


def _cards(data: Data) -> Iterator[Card]:
    layouts = data["layouts"]
    columns = [
        Column("place", "count"),
        *(Column(title, "text" if title == "recompute" else "count") for title in CHOICES),
        Column("step", "ns", has_bars=True),
        Column("memory", "bytes", "The worst rank's peak.", has_bars=True),
        Column("MFU", "share"),
        Column("bubble", "share"),
        Column("exposed", "share", "Communication that no compute hides."),
    ]
    rows = [_row(place, layout) for place, layout in enumerate(layouts, 1)]
    yield Table(title="Layouts, fastest first (predicted)", columns=columns, rows=rows)
    yield _time_against_memory(layouts, data["capacity_bytes"])
    yield _splits(layouts)


def _row(place: int, layout: Data) -> Row:
    exposed = layout["exposed_communication_s"] / layout["step_s"]
    needs = layout["step_s"] * 1e9, layout["memory_bytes"]
    shares = layout["mfu"], layout["bubble_share"], exposed
    cells = [place, *(layout[key] for key in CHOICES.values()), *needs, *shares]
    return Row(cells, tone="good" if place == 1 else None)


def _time_against_memory(layouts: Sequence[Data], capacity_bytes: int) -> Chart:
    sizes = [layout["memory_bytes"] for layout in layouts]
    times = [layout["step_s"] * 1e9 for layout in layouts]
    tips = [f"{place}. {layout_text(layout)}" for place, layout in enumerate(layouts, 1)]
    limit = [capacity_bytes] * 2, [min(times), max(times)]
    return Chart(
        title="Time against memory (predicted)",
        x=Axis("the worst rank's peak", "bytes"),
        y=Axis("step", "ns"),
        series=[
            Series("the fastest", sizes[:1], times[:1], "star", tips=tips[:1], tone="good"),
            Series("others", sizes[1:], times[1:], "points", tips=tips[1:]),
            Series("the device's memory", *limit, "guide"),
        ],
        note="Lower and further left is better.",
    )


def _splits(layouts: Sequence[Data]) -> Chart:
    shown = layouts[:_MOST_BARS]
    places = [str(place) for place in range(1, len(shown) + 1)]
    tips = list(map(layout_text, shown))
    parts = {
        "compute": "compute_s",
        "exposed communication": "exposed_communication_s",
        "bubble": "bubble_s",
    }
    return Chart(
        title="Where each layout's step goes (predicted)",
        x=Axis("step", "ns"),
        y=Axis("place", "text"),
        series=[
            Series(part, [layout[key] * 1e9 for layout in shown], places, "bars", tips=tips)
            for part, key in parts.items()
        ],
        is_stacked=True,
        note=f"The first {len(shown)} of {len(layouts):,}." if layouts[len(shown) :] else "",
    )
