"""A benchmark's results, and the gain of one over another, as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opscope.messages import counted, printable, size_text
from opscope.report.notebook import Displayed
from opscope.report.page.cards import Section
from opscope.report.text import table
from opscope.tuning.bench.gains import Gains
from opscope.tuning.bench.results import Machine, Measurement, Results

# With fewer, the 99th percentile is little more than the slowest call.
_CALLS_FOR_P99 = 100


def headline(results: Results) -> str:
    best, top = results.best(), fastest(results)
    answer = f"{top.precision.upper()} serves {top.rows_per_s:,.1f} rows/s on {_split(top)}"
    if "fp32" in best and top.precision != "fp32":
        answer += f", {top.rows_per_s / best['fp32'].rows_per_s:.2f}x FP32's best"
    return f"{answer} (measured)."


def fastest(results: Results) -> Measurement:
    return max(results.best().values(), key=lambda each: each.rows_per_s)


def gain_over_fp32(results: Results, each: Measurement) -> float | None:
    """At the same split."""
    fp32 = {(m.instances, m.cores): m for m in results.measurements if m.precision == "fp32"}
    baseline = fp32.get((each.instances, each.cores))
    return each.rows_per_s / baseline.rows_per_s if baseline else None


def notices_of(results: Results) -> list[str]:
    is_rough = min(each.calls for each in results.measurements) < _CALLS_FOR_P99
    rough = f"A p99 of under {_CALLS_FOR_P99} calls is rough; time more of them."
    return [*results.notices, *([rough] if is_rough else [])]


def render_results(results: Results) -> list[str]:
    def row(each: Measurement) -> list[str]:
        gain = gain_over_fp32(results, each)
        return [
            each.precision.upper(),
            *map(str, (each.instances, each.cores)),
            f"{each.rows_per_s:,.1f}",
            f"{gain:.2f}x" if gain else "-",
            *(f"{value:,.2f}" for value in (each.p50_ms, each.p99_ms)),
            size_text(each.memory_bytes),
            f"{each.calls:,}",
        ]

    header = ["Precision", "Instances", "Cores each", "Rows/s", "To FP32", "p50 ms", "p99 ms"]
    rows = [row(each) for each in sorted(results.measurements, key=lambda each: each.precision)]
    lines = [
        headline(results),
        f"{results.model}: {fastest(results).input}, batch size {results.batch_size}.",
        f"{machine_text(results.machine)}.",
        "",
        *table([*header, "Memory", "Calls"], rows, left_columns=1),
        "",
        *notices_of(results),
    ]
    return list(map(printable, lines))


@dataclass(frozen=True, repr=False)
class BenchDiff(Gains, Displayed):
    """One machine against another. Printing it shows the table."""

    def __repr__(self) -> str:
        return "\n".join(render_gains(self))

    def _section(self) -> Section:
        from opscope.report.sections.benches import Compared, gains_section

        return gains_section(self.candidate.model, Compared(**describe_gains(self)))

    def _records(self) -> list[dict[str, Any]]:
        return list(describe_gains(self)["rows"])


def render_gains(found: BenchDiff) -> list[str]:
    rows = [
        [
            row.precision.upper(),
            *(
                cell
                for each in (row.reference, row.candidate)
                for cell in (f"{each.instances} x {each.cores}", f"{each.rows_per_s:,.2f}")
            ),
            f"{row.gain:+.0%}",
            f"{row.gain_per_core:+.0%}",
            f"{row.reference.p99_ms:,.1f} -> {row.candidate.p99_ms:,.1f}",
        ]
        for row in found.rows
    ]
    header = ["Precision", "Reference", "Rows/s", "Candidate", "Rows/s", "Gain", "Per core"]
    lines = [
        gain_text(found.verdict, found.headline.precision, found.headline.gain),
        f"Reference: {machine_text(found.reference.machine)}.",
        f"Candidate: {machine_text(found.candidate.machine)}.",
        f"{found.candidate.model}, batch size {found.candidate.batch_size}; each at its best "
        "split, as instances x cores.",
        "",
        *table([*header, "p99 ms"], rows, left_columns=1),
        "",
        *found.notices,
    ]
    return list(map(printable, lines))


def gain_text(verdict: str, precision: str, gain: float) -> str:
    return (
        f"{verdict}: in {precision.upper()}, the candidate has {1 + gain:.2f}x the reference's "
        "throughput (measured)."
    )


def describe_gains(found: BenchDiff) -> dict[str, Any]:
    header, *rows = gain_rows(found)
    return {
        "kind": "bench",
        "verdict": found.verdict,
        "culprit": found.culprit,
        "numbers": "measured",
        "reference_machine": found.reference.machine.model_dump(),
        "candidate_machine": found.candidate.machine.model_dump(),
        "rows": [dict(zip(header, row, strict=True)) for row in rows],
        "notices": found.notices,
    }


def gain_rows(found: BenchDiff) -> Iterator[list[Any]]:
    sides = ("reference", "candidate")
    fields = ("instances", "cores", "rows_per_s", "p50_ms", "p99_ms", "memory_bytes")
    yield ["precision", "gain", "gain_per_core", *(f"{s}_{f}" for s in sides for f in fields)]
    for row in found.rows:
        values = (getattr(getattr(row, side), field) for side in sides for field in fields)
        yield [row.precision, row.gain, row.gain_per_core, *values]


def _split(each: Measurement) -> str:
    return f"{counted(each.instances, 'instance')} of {counted(each.cores, 'core')}"


def machine_text(machine: Machine) -> str:
    return (
        f"{machine.cpu}, {machine.isa}, {counted(machine.physical_cores, 'core')} "
        f"({counted(machine.threads, 'thread')}) in {counted(machine.sockets, 'socket')}"
    )
