"""A profile's summaries as text."""

from collections.abc import Sequence

from opscope.messages import counted, printable, size_text
from opscope.report.text import short_path, table
from opscope.timing.choice import BEYOND_THE_MODEL
from opscope.timing.summary import Row, SectionSummary, Summary

NOUNS = {"kind": "op kind", "layer": "layer", "module": "module", "op": "op"}
_PARTS = {
    "work": "work_ns",
    "serial": "serial_ns",
    "wake-up": "wake_up_ns",
    "barrier": "barrier_ns",
    "inner": "inner_wait_ns",
    "unseen": "unseen_ns",
}
_OVERVIEW_ROWS = {"kind": 5, "layer": 4, "thread": 4}


def time_text(time_ns: float) -> str:
    for unit in ("ns", "us", "ms"):
        if abs(time_ns) < 999.5:
            return f"{time_ns:.3g} {unit}" if abs(time_ns) >= 0.5 else "0"
        time_ns /= 1000
    return f"{time_ns:.3g} s" if abs(time_ns) < 999.5 else f"{time_ns:,.0f} s"


def more(rows: Sequence[object], limit: int | None) -> list[str]:
    return [f"... and {len(rows) - limit:,} more"] if limit and len(rows) > limit else []


def render_summary(summary: Summary, view: str | None, limit: int | None) -> list[str]:
    """Without a view, show the main section in all of the usual ones. A limit of 0 is none."""
    ending = [*caveats(summary), printable(f"Run: {short_path(summary.folder)}")]
    if not summary.sections:
        return [why_empty(summary), *ending]
    main = summary.main_section()
    lines = [*headline(main, summary), "", *_sections_table(summary)]
    if view is None:
        for name, rows in _OVERVIEW_ROWS.items():
            lines += _view(main, name, rows if limit is None else limit)
    else:
        for section in summary.sections:
            lines += _view(section, view, 20 if limit is None else limit)
    return [*lines, "", *map(printable, [*_peaks(main), *notes_on(summary, main)]), *ending]


def why_empty(summary: Summary) -> str:
    if summary.is_partial and summary.runtime != "pytorch":
        return "No chosen op has a time; fused and skipped nodes have none."
    return "No op was recorded."


def headline(main: SectionSummary, summary: Summary) -> list[str]:
    ops = main.ops
    speed = f" ({main.tokens * 1e9 / max(main.round_ns, 1):,.1f} tokens/s)" if main.tokens else ""
    threads = f" on {counted(main.threads, 'thread')}" if main.threads else ""
    first = f"{main.name.capitalize()} takes {time_text(main.round_ns)} a round{threads}{speed}"
    if summary.is_partial:
        first += f", the chosen ops {time_text(ops.time_ns)} of it"
    kind, layer = (
        f"{main.by[by][0].name} ({main.by[by][0].share:.0%})" for by in ("kind", "layer")
    )
    waits_ns = ops.wake_up_ns + ops.barrier_ns + ops.inner_wait_ns
    shares = {"parallel work": ops.work_ns, "serial": ops.serial_ns, "waiting": waits_ns}
    shares["with threads unseen"] = ops.unseen_ns
    shares = {name: ns / max(ops.time_ns, 1) for name, ns in shares.items()}
    split = [f"{share:.0%} {name}" for name, share in shares.items() if share >= 0.005]
    lines = [f"{first}.", f"Slowest op kind: {kind}. Slowest layer: {layer}."]
    return [*map(printable, lines), *([f"The ops' time is {', '.join(split)}."] if split else [])]


def _sections_table(summary: Summary) -> list[str]:
    rest = "all else" if summary.is_partial else "between ops"
    header = ["per round", "rounds", "mean", "median", "spread", "in ops", rest, "opscope's own"]
    rows = [
        [
            section.name + " (warm-up)" * section.is_warm_up,
            f"{section.rounds:,}",
            *map(time_text, (section.round_ns, section.median_ns)),
            f"±{time_text(section.spread_ns)}" if section.rounds > 1 else "-",
            *map(time_text, (section.ops.time_ns, section.between_ops_ns, section.own_ns)),
        ]
        for section in summary.sections
    ]
    return table(header, rows, left_columns=1)


def _view(section: SectionSummary, view: str, limit: int) -> list[str]:
    if view == "thread":
        return _thread_table(section, limit)
    rows = section.by[view]
    shown = rows[: limit or None]
    always = () if section.ops.unseen_ns >= section.ops.time_ns else list(_PARTS)[:4]
    parts = {k: field for k, field in _PARTS.items() if k in always or getattr(section.ops, field)}
    has_memory = view in ("layer", "module") and section.ops.peak_memory_bytes is not None

    def cells(row: Row) -> list[str]:
        return [
            row.name,
            f"{row.calls:,.1f}".removesuffix(".0"),
            time_text(row.time_ns),
            f"{row.share:.1%}",
            *(_share(getattr(row, field), row.time_ns) for field in parts.values()),
            _rate(row.flops_per_s, row.flops_of_peak),
            _rate(row.bytes_per_s, row.bytes_of_peak),
            *([size_text(row.peak_memory_bytes or 0)] if has_memory else []),
        ]

    header = [f"{section.name} by {NOUNS[view]}", "calls", "time", "share", *parts]
    header += ["GFLOP/s", "GB/s", *(["peak memory"] if has_memory else [])]
    return ["", *table(header, list(map(cells, shown)), left_columns=1), *more(rows, limit)]


def _thread_table(section: SectionSummary, limit: int) -> list[str]:
    if not section.by_thread:
        return ["", f"No thread was seen in {section.name}."]
    parts = _PARTS | {"idle": "idle_ns"}
    del parts["unseen"]
    if not section.ops.inner_wait_ns:
        del parts["inner"]
    has_ranks = len(section.round_ns_by_rank) > 1
    rows = [
        [
            f"{row.thread} of rank {row.rank}" if has_ranks else str(row.thread),
            *(time_text(getattr(row, field)) for field in parts.values()),
        ]
        for row in section.by_thread
    ]
    header = [f"{section.name} by thread", *parts]
    return ["", *table(header, rows[: limit or None], left_columns=1), *more(rows, limit)]


def _share(part_ns: float, whole_ns: float) -> str:
    return f"{part_ns / whole_ns:.0%}" if part_ns >= 0.5 and whole_ns else "-"


def _rate(per_s: float | None, of_peak: float | None) -> str:
    if per_s is None:
        return "-"
    rate = f"{per_s / 1e9:,.0f}" if per_s >= 99.95e9 else f"{per_s / 1e9:.1f}"
    return rate if of_peak is None else f"{rate} {f'({of_peak:.0%})':>6}"


def _peaks(main: SectionSummary) -> list[str]:
    if not (main.peak_flops_per_s and main.peak_bytes_per_s):
        return []
    return [
        "Rates are predicted work over measured time; in brackets, of the peaks of "
        f"{main.peak_flops_per_s / 1e9:,.0f} GFLOP/s and {main.peak_bytes_per_s / 1e9:.1f} GB/s."
    ]


def notes_on(summary: Summary, main: SectionSummary) -> list[str]:
    notes = []
    if main.peaks_may_be_low:
        notes.append("Other programs had the cores as the peaks were measured; waits may be long.")
    if len(ranks := main.round_ns_by_rank) > 1:
        slowest, fastest = max(ranks, key=ranks.__getitem__), min(ranks, key=ranks.__getitem__)
        notes.append(
            f"Times are means over {len(ranks)} ranks; the slowest is rank {slowest} "
            f"({time_text(ranks[slowest])}) and the fastest rank {fastest} "
            f"({time_text(ranks[fastest])})."
        )
    if others := ", ".join(map(str, main.other_thread_counts)):
        notes.append(f"Some rounds had other thread counts ({others}); --threads compares them.")
    for section in summary.sections:
        if pause := section.long_pause:
            notes.append(
                f"{section.name.capitalize()} spends {time_text(pause.time_ns)} in no kernel, "
                f"between {pause.after} and {pause.before}."
            )
        beyond = (row for row in section.by["layer"] if row.name in BEYOND_THE_MODEL)
        if said := [f"{time_text(r.time_ns)} in {r.name}" for r in beyond if r.share >= 0.01]:
            notes.append(
                f"{section.name.capitalize()} includes {' and '.join(said)}, beyond the model."
            )
    if main.fused or main.skipped:
        notes.append(
            f"Nodes with no time a round: {main.fused:,.0f} fused, {main.skipped:,.0f} skipped."
        )
    left_out = (s for s in summary.sections if s.warm_up_left_out)
    if said := [f"{counted(s.warm_up_left_out, 'round')} of {s.name}" for s in left_out]:
        notes.append(f"Left out as warm-up: {', '.join(said)}.")
    if lost := list(dict.fromkeys(n for s in summary.sections for n in s.layers_left_out)):
        names = ", ".join(f'"{name}"' for name in lost[:3])
        names += f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
        notes.append(f"Not shown, as they ran only in warm-up: {names}; --warm-up 0 shows them.")
    if cold := [section.name for section in summary.sections if section.is_warm_up]:
        notes.append(f"Only warm-up ran of {' and '.join(cold)}, so that is shown; it may be slow.")
    for section in summary.sections:
        if backends := section.unseen_ns_by_backend:
            times = (
                time_text(ns) + ("" if name == "unseen" else f" in {name}")
                for name, ns in backends.items()
            )
            notes.append(f"Threads could not be seen for {', '.join(times)} of {section.name}.")
    return notes


def caveats(summary: Summary) -> list[str]:
    lines = []
    if summary.dropped_events:
        lines.append(
            f"Dropped: {counted(summary.dropped_events, 'event')}, "
            "whose time is missing or shown as serial."
        )
    if ranks := summary.unfinished_ranks:
        who = f"Rank {', '.join(map(str, ranks))}" if ranks != [0] else "The recording"
        lines.append(f"{who} did not finish; the rounds until then are shown.")
    return lines
