"""A prediction: where a step's time goes, its schedule, and its memory."""

from collections.abc import Iterator, Mapping
from typing import Any

from opscope.comm.viewing.tracks import Track
from opscope.report.page.cards import Axis, Card, Chart, Column, Remark, Row, Section, Series, Table
from opscope.report.predictions import (
    Data,
    fit_text,
    memory_parts,
    setting_text,
    step_parts,
    step_text,
)
from opscope.report.sections.comm.schedules import schedule
from opscope.report.sections.comm.times import time_pie
from opscope.report.sections.origin import origin_facts
from opscope.report.text import command

_NEAR = 10


def prediction_section(
    path: str, manifest: Mapping[str, Any], tracks: Mapping[int, Track]
) -> Section:
    data = manifest["prediction"]
    remarks = [Remark(f"{step_text(data)}. {setting_text(data)}", command_of(data))]
    if data["memory"]:
        remarks.append(Remark(f"{fit_text(data)}.", tone="good" if data["fits"] else "bad"))
    return Section(
        kind="prediction",
        title=path,
        facts=origin_facts(manifest),
        remarks=remarks,
        cards=list(_cards(data, tracks)),
    )


def command_of(data: Data) -> str:
    return command(*data["next"])


def _cards(data: Data, tracks: Mapping[int, Track]) -> Iterator[Card]:
    parts_ns = {part: seconds * 1e9 for part, seconds in step_parts(data).items()}
    whose = f"Of rank {data['rank']}, which computes most."
    yield Table(
        title="Where a step goes (predicted)",
        columns=[
            Column("part", "text"),
            Column("time", "ns", has_bars=True),
            Column("share", "share"),
        ],
        rows=[Row([part, ns, ns / 1e9 / data["step_s"]]) for part, ns in parts_ns.items()],
        note=f"{whose} Exposed communication is what no compute hides.",
    )
    if tracks:
        has_stages = data.get("pipeline_model_parallel", 1) > 1
        idle = "bubble" if has_stages else "waiting"
        yield schedule(tracks, has_stages, idle, _schedule_note(data, tracks))
    yield time_pie("Overall split of a step (predicted)", parts_ns, whose)
    if data["memory"]:
        yield memory_chart(data)


def _schedule_note(data: Data, tracks: Mapping[int, Track]) -> str:
    note = "Communication shows where no compute hides it."
    if "frame" in data:
        note += " A pass bears its micro-batch's number, and includes the collectives inside it."
    last_ns = max(track.end_ns.max(initial=0) for track in tracks.values())
    if last_ns < 0.99e9 * data["step_s"] - 1:
        note += " Aggregated: rounds of micro-batches repeat, so only the first few are here."
    return note


def memory_chart(data: Data) -> Chart:
    parts = memory_parts(data) | {"in all": data["memory_bytes"]}
    names, capacity = list(parts), data["capacity_bytes"]
    series = [Series("needed", list(parts.values()), names, "bars")]
    # Far off, it would leave the bars no room.
    if capacity < _NEAR * data["memory_bytes"]:
        series.append(Series("the device's memory", [capacity] * 2, [names[0], names[-1]], "guide"))
    return Chart(
        title="Memory at its peak (predicted)",
        x=Axis(unit="bytes"),
        y=Axis(unit="text"),
        series=series,
        note=f"Of rank {data['memory']['rank']}, which needs most.",
    )
