"""What a rank sends, by collective, by group and by size."""

import itertools
from collections.abc import Iterator, Sequence

from opscope.comm.viewing.traffic import Sum, Traffic
from opscope.messages import counted, size_text
from opscope.report.page.cards import Axis, Card, Cell, Chart, Column, Pie, Row, Series, Table
from opscope.report.page.tables import duration_text

_SIZE = Axis("size of a call's full buffer", "bytes", is_log=True)
_TITLES = {"op": "collective", "group": "group"}
_BUSBW = (
    "busbw is worked out from a call's size, group and time, as in nccl-tests. "
    "A point's area follows its count."
)


def largest_first(sums: Sequence[Sum]) -> list[Sum]:
    return sorted(sums, key=lambda each: -each.bytes)


def totals_table(step: Traffic, whole: Traffic | None, title: str, note: str) -> Table:
    """`whole` is all of a run that has more than its steady step."""
    columns = [
        Column("collective", "text"),
        Column("group", "text"),
        Column("calls", "count"),
        Column("bytes", "bytes", "Each call counts its full buffer.", has_bars=True),
        Column("share of bytes", "share"),
        *[Column("time", "ns", has_bars=True), Column("busbw", "bytes/s")] * step.is_timed,
        *[Column("calls in all", "count"), Column("bytes in all", "bytes")] * bool(whole),
    ]
    sums = {each.event: each for each in largest_first(step.by("op", "group"))}
    in_all = {each.event: each for each in whole.by("op", "group")} if whole else {}
    total_bytes = sum(each.bytes for each in sums.values()) or 1

    def cells(each: Sum) -> list[Cell]:
        event, over = each.event, in_all.get(each.event)
        return [
            *(event.op, event.group, each.calls, each.bytes, each.bytes / total_bytes),
            *((each.taken_ns or None, each.busbw) if step.is_timed else ()),
            *((over.calls, over.bytes) if over else ()),
        ]

    rows = [Row(cells(each)) for each in sums.values()]
    rows += [Row(cells(Sum(e, 0, 0, 0, 0)), tone="muted") for e in in_all if e not in sums]
    return Table(title=title, columns=columns, rows=rows, note=note)


def call_charts(step: Traffic) -> Iterator[Card]:
    ops = largest_first(step.by("op"))
    labels = [f"{each.event.op} ({each.calls:,})" for each in ops]
    calls = [each.calls for each in ops]
    yield Pie(title="Share of calls", labels=labels, values=calls, unit="count")
    labels = [f"{each.event.op} ({size_text(each.bytes)})" for each in ops]
    yield Pie(title="Share of bytes", labels=labels, values=[e.bytes for e in ops], unit="bytes")
    for column in _TITLES:
        yield Chart(
            title=f"Size and count by {_TITLES[column]}",
            x=_SIZE,
            y=Axis("calls in a step", "count", is_log=True),
            series=[_counts(*part) for part in _by_size(step, column)],
            note=_sizes_note(step),
        )
    for column in _TITLES if step.is_timed else ():
        yield Chart(
            title=f"Bus bandwidth by {_TITLES[column]} (measured)",
            x=_SIZE,
            y=Axis("busbw", "bytes/s"),
            series=[_bandwidths(*part) for part in _by_size(step, column)],
            note=_BUSBW,
        )
    yield Chart(
        title="CDF of sizes",
        x=_SIZE,
        y=Axis("calls of that size or less", "share"),
        series=[_cumulative(*part) for part in _by_size(step, "op")],
        note=_sizes_note(step),
    )


def _by_size(step: Traffic, column: str) -> Iterator[tuple[str, list[Sum]]]:
    """The order is the same in every chart, and so then are the colours."""
    sums = sorted(step.by(column, "bytes"), key=_size)
    for whole in largest_first(step.by(column)):
        label = getattr(whole.event, column)
        yield label or "-", [each for each in sums if getattr(each.event, column) == label]


def _size(each: Sum) -> float:
    # A logarithmic axis has no place for nothing.
    return each.event.bytes or 1


def _counts(label: str, sums: list[Sum]) -> Series:
    sizes, counts = list(map(_size, sums)), [each.calls for each in sums]
    return Series(label, sizes, counts, "points", tips=list(map(_tip, sums)))


def _bandwidths(label: str, sums: list[Sum]) -> Series:
    sums = [each for each in sums if each.busbw is not None]
    return Series(
        label,
        list(map(_size, sums)),
        [each.busbw for each in sums],
        "points",
        tips=list(map(_tip, sums)),
        sizes=[each.calls for each in sums],
    )


def _cumulative(label: str, sums: list[Sum]) -> Series:
    counts = list(itertools.accumulate(each.calls for each in sums))
    sizes = list(map(_size, sums))
    return Series(label, [sizes[0], *sizes], [0, *(n / counts[-1] for n in counts)], "steps")


def _tip(each: Sum) -> str:
    tip = f"{counted(each.calls, 'call')} of {each.bytes / each.calls:,.0f} bytes"
    if each.taken_ns:
        tip += f"\n{duration_text(each.taken_ns / each.calls)} each"
    return tip if each.busbw is None else f"{tip}, at a busbw of {size_text(each.busbw)}/s"


def _sizes_note(step: Traffic) -> str:
    has_empty = any(not each.bytes for each in step.by("bytes"))
    notes = ["Aggregated: sizes within 9% of one another are one point."] * step.has_rounded_sizes
    return " ".join(notes + ["Calls that carry nothing stand at 1 B."] * has_empty)
