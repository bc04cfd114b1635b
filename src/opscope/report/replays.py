"""A replay's times, as text."""

from collections.abc import Sequence
from typing import Any

from opscope.comm.replaying.results import Row, Summary
from opscope.messages import counted, printable
from opscope.report.hangs import named_ranks
from opscope.report.text import duration, table

_COMPUTE = {"wait": "compute as timed waits", "kernels": "real kernels", "none": "no compute"}


def render_failure(failure: dict[str, Any]) -> str:
    ranks = failure["ranks"]
    who = named_ranks(ranks).capitalize() if ranks else "The replay"
    return printable(f"{who} {failure['reason']}.")


def render_replay(summary: Summary, limit: int) -> list[str]:
    """With a `limit` of 0, every row is shown."""
    lines = [render_failure(summary.failure)] if summary.failure else []
    lines += [render_title(summary), *render_step(summary)]
    if not summary.rows:
        return [*lines, "No collective finished." if summary.failure else "Nothing was sent."]
    costliest = sorted(summary.rows, key=lambda row: -row.count * row.mean_ns)[: limit or None]
    header = ["op", "group", "dtype", "ranks", "bytes", "calls", "mean", "p50", "p90", "p99"]
    rows = [_cells(row) for row in summary.rows if row in costliest]
    lines += ["", "Measured, in microseconds and GB/s:"]
    lines += table([*header, "algbw", "busbw"], rows, left_columns=3)
    if hidden := len(summary.rows) - len(rows):
        lines.append(f"and {counted(hidden, 'row')} that took less time (--limit 0 in show)")
    return lines


def render_title(summary: Summary) -> str:
    is_folded = summary.full_world_size != summary.world_size
    parts = [
        f"{summary.name} on {summary.world_size:,} ranks over {summary.backend}",
        *([f"folded from {summary.full_world_size:,}"] if is_folded else []),
        *([f"scaled by {summary.scale:g}"] if summary.scale != 1 else []),
        _COMPUTE[summary.compute],
    ]
    return printable(", ".join(parts))


def render_step(summary: Summary) -> list[str]:
    if summary.step_s is None or summary.step_range_s is None:
        return ["No step finished."]
    fastest, slowest = (duration(seconds * 1e9) for seconds in summary.step_range_s)
    spread = f" (median of {summary.steps}, {fastest} to {slowest})" if summary.steps > 1 else ""
    waiting = duration((summary.exposed_s or 0) * 1e9)
    lines = [f"A step took {duration(summary.step_s * 1e9)}{spread}; a rank waited for {waiting}"]
    if (slow := summary.slow) is None:
        return [*lines, "No rank is slower than the others."]
    where = f"Slow rank: {slow.rank}" + (f", on {slow.host}" if slow.host else "")
    return [*lines, printable(f"{where}. It takes {duration(slow.excess_ns)} more in each step.")]


def _cells(row: Row) -> list[str]:
    times = (f"{ns / 1e3:,.0f}" for ns in (row.mean_ns, row.p50_ns, row.p90_ns, row.p99_ns))
    counts = (f"{count:,}" for count in (row.ranks, row.bytes, row.count))
    return [row.op, row.group or "-", row.dtype, *counts, *times, *_bandwidths(row)]


def _bandwidths(row: Row) -> list[str]:
    return [f"{rate:.{2 if rate >= 0.1 else 4}f}" for rate in (row.algbw, row.busbw)]


def render_suite(numbers: Sequence[int], summaries: Sequence[Summary]) -> list[str]:
    def cells(number: int, summary: Summary) -> list[str]:
        step = "-" if summary.step_s is None else duration(summary.step_s * 1e9)
        slow = str(summary.slow.rank) if summary.slow else "-"
        top = max(summary.rows, key=lambda row: row.count * row.mean_ns, default=None)
        costliest = [f"{top.op} in {top.group}", *_bandwidths(top)] if top else ["-"] * 3
        return [str(number), summary.name, costliest[0], step, *costliest[1:], slow]

    rows = [cells(*pair) for pair in zip(numbers, summaries, strict=False)]
    return table(["row", "model", "costliest", "step", "algbw", "busbw", "slow rank"], rows, 3)
