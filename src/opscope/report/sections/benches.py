"""Throughput and latency: of each split of one machine, and of one machine against another."""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import BaseModel, Field

from opscope.report import benches as text
from opscope.report.page.cards import Axis, Chart, Column, Remark, Row, Section, Series, Table
from opscope.report.sections.origin import origin_facts
from opscope.report.text import command
from opscope.tuning.bench.results import Machine, Measurement, Results

_NS_PER_MS = 1e6


class _Gain(BaseModel):
    precision: str
    gain: float
    gain_per_core: float
    reference_rows_per_s: float
    candidate_rows_per_s: float
    reference_p99_ms: float
    candidate_p99_ms: float


class Compared(BaseModel):
    """What is shown of `describe_gains`, which is all that a saved diff holds."""

    verdict: str
    reference_machine: Machine
    candidate_machine: Machine
    rows: list[_Gain] = Field(min_length=1)
    notices: list[str]


def bench_section(title: str, results: Results) -> Section:
    top = text.fastest(results)
    profile = command("profile", "--model", results.model)
    return Section(
        kind="bench",
        title=title,
        remarks=[Remark(text.headline(results), profile)],
        facts=[
            ("Model", results.model),
            ("Input", f"{top.input}, batch size {results.batch_size}"),
            ("On", text.machine_text(results.machine)),
            *origin_facts({"created": results.created, "command": results.command}),
        ],
        cards=[_table(results, top), *_charts(results)],
        notices=text.notices_of(results),
    )


def _split(each: Measurement) -> str:
    return f"{each.instances} x {each.cores}"


def _table(results: Results, top: Measurement) -> Table:
    def row(each: Measurement) -> Row:
        speed = each.rows_per_s, text.gain_over_fp32(results, each)
        latency = each.p50_ms * _NS_PER_MS, each.p99_ms * _NS_PER_MS
        cells = each.precision.upper(), each.instances, each.cores, *speed, *latency
        return Row([*cells, each.memory_bytes, each.calls], tone="good" if each is top else None)

    return Table(
        title="Throughput and latency",
        columns=[
            Column("precision", "text"),
            *(Column(title, "count") for title in ("instances", "cores each")),
            Column("rows/s", has_bars=True),
            Column("to FP32", "ratio", "At the same split"),
            *(Column(title, "ns", "Of one call") for title in ("p50", "p99")),
            Column("memory", "bytes", "Of all instances"),
            Column("calls", "count"),
        ],
        rows=[row(each) for each in sorted(results.measurements, key=lambda m: m.precision)],
    )


def _charts(results: Results) -> Iterator[Chart]:
    by_precision = defaultdict(list)
    for each in results.measurements:
        by_precision[each.precision.upper()].append(each)
    yield Chart(
        title="Throughput by split",
        x=Axis("instances x cores each", "text"),
        y=Axis("rows/s"),
        series=[
            Series(precision, [*map(_split, part)], [each.rows_per_s for each in part], "bars")
            for precision, part in by_precision.items()
        ],
    )
    yield Chart(
        title="Throughput against latency",
        note="A point is a split. Up and to the left is better.",
        x=Axis("p99 of a call", "ns"),
        y=Axis("rows/s"),
        series=[
            Series(
                precision,
                [each.p99_ms * _NS_PER_MS for each in part],
                [each.rows_per_s for each in part],
                "points",
                tips=[*map(_split, part)],
            )
            for precision, part in by_precision.items()
        ],
    )


def gains_section(title: str, found: Compared) -> Section:
    def row(each: _Gain) -> Row:
        rates = each.reference_rows_per_s, each.candidate_rows_per_s
        latency = each.reference_p99_ms * _NS_PER_MS, each.candidate_p99_ms * _NS_PER_MS
        return Row([each.precision.upper(), *rates, each.gain, each.gain_per_core, *latency])

    top, sides = max(found.rows, key=lambda r: r.reference_rows_per_s), ("reference", "candidate")
    table = Table(
        title="Gains",
        note="Each machine is at its best split.",
        columns=[
            Column("precision", "text"),
            *(Column(f"{side} rows/s") for side in sides),
            *(Column(title, "share") for title in ("gain", "gain per core")),
            *(Column(f"{side} p99", "ns") for side in sides),
        ],
        rows=list(map(row, found.rows)),
    )
    return Section(
        kind="diff",
        title=title,
        remarks=[Remark(text.gain_text(found.verdict, top.precision, top.gain))],
        facts=[
            ("Reference", text.machine_text(found.reference_machine)),
            ("Candidate", text.machine_text(found.candidate_machine)),
        ],
        cards=[table],
        notices=found.notices,
    )
