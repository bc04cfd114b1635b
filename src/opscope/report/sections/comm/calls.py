"""What a rank sends, by collective, by group and by size."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from opscope.comm.viewing.traffic import Sum, Traffic
from opscope.messages import counted, size_text
from opscope.report.page.cards import Axis, Card, Cell, Chart, Column, Pie, Row, Series, Table
from opscope.report.page.tables import duration_text

_SIZE = Axis("size of a call's full buffer", "bytes", is_log=True)
_TITLES = {"op": "collective", "group": "group"}
_FEW_CALLS = 20
_BUSBW = (
    "busbw is worked out from a call's size, group and time, as in nccl-tests. "
    "A point's area follows its count."
)


def largest_first(sums: Sequence[Sum]) -> list[Sum]:
    return sorted(sums, key=lambda each: -each.bytes)


def share(part: float, whole: float) -> float:
    """Four bytes among gigabytes are 0%, which reads better than their digits."""
    return round(part / (whole or 1), 5)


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
    sums |= {event: Sum(event, 0, 0, 0, 0) for event in in_all if event not in sums}
    total_bytes = sum(each.bytes for each in sums.values())
    sizes = defaultdict(list)
    for each in largest_first(step.by("op", "group", "bytes")):
        sizes[each.event._replace(bytes=None)].append(each)

    def amounts(each: Sum) -> list[Cell]:
        times = (each.taken_ns or None, each.busbw) if step.is_timed else ()
        return [each.calls, each.bytes, share(each.bytes, total_bytes), *times]

    rows = []
    for event, each in sums.items():
        over = [in_all[event].calls, in_all[event].bytes] if whole else []
        cells = [event.op, event.group, *amounts(each), *over]
        rows.append(Row(cells, tone=None if each.calls else "muted"))
        for one in sizes[event]:
            label = f"of {one.bytes / one.calls:,.0f} bytes"
            rows.append(Row([label, "", *amounts(one), *[""] * len(over)], depth=1))
    return Table(title=title, columns=columns, rows=rows, note=note)


def call_charts(step: Traffic) -> Iterator[Card]:
    ops = largest_first(step.by("op"))
    labels = [f"{each.event.op} ({each.calls:,})" for each in ops]
    calls = [each.calls for each in ops]
    yield Pie(title="Share of calls, by collective", labels=labels, values=calls, unit="count")
    labels = [f"{each.event.op} ({size_text(each.bytes)})" for each in ops]
    yield Pie(
        title="Share of bytes, by collective",
        labels=labels,
        values=[e.bytes for e in ops],
        unit="bytes",
    )
    for column, word in _TITLES.items():
        parts = _by_size(step, column)
        most = max(each.calls for sums in parts.values() for each in sums)
        yield Chart(
            title=f"Size and count by {word}",
            x=_SIZE,
            y=Axis("calls in a step", "count", is_log=most > _FEW_CALLS),
            series=[_counts(*part) for part in parts.items()],
            note=_note(step, parts),
        )
    for column, word in _TITLES.items() if step.is_timed else ():
        # A group's collectives differ in their bandwidth, so each keeps its own points.
        parts = _by_size(step, column, "op")
        yield Chart(
            title=f"Bus bandwidth by {word} (busbw, measured)",
            x=_SIZE,
            y=Axis("busbw", "bytes/s"),
            series=[_bandwidths(*part) for part in parts.items()],
            note=f"{_BUSBW} {_note(step, parts)}",
        )
    parts = _by_size(step, "op")
    yield Chart(
        title="CDF of message sizes",
        x=_SIZE,
        y=Axis("calls of that size or less", "share"),
        series=[_cumulative(*part) for part in parts.items()],
        note=_note(step, parts),
    )


def _by_size(step: Traffic, column: str, *others: str) -> dict[str, list[Sum]]:
    """The order is the same in every chart, and so then are the colours."""
    parts: dict[str, list[Sum]] = {
        str(getattr(each.event, column)): [] for each in largest_first(step.by(column))
    }
    for each in sorted(step.by(*{column, *others, "bytes"}), key=_size):
        parts[str(getattr(each.event, column))].append(each)
    return parts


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
    tip = f"{each.event.op}\n" if each.event.op and each.event.group else ""
    tip += f"{counted(each.calls, 'call')} of {each.bytes / each.calls:,.0f} bytes"
    if each.taken_ns:
        tip += f"\n{duration_text(each.taken_ns / each.calls)} each"
    return tip if each.busbw is None else f"{tip}, at a busbw of {size_text(each.busbw)}/s"


def _note(step: Traffic, parts: dict[str, list[Sum]]) -> str:
    notes = {
        # A chart of one series has no legend.
        f"All are {next(iter(parts))}.": len(parts) == 1,
        "Aggregated: sizes within 9% of one another are one point.": step.has_rounded_sizes,
        "Calls that carry nothing stand at 1 B.": any(
            not each.bytes for sums in parts.values() for each in sums
        ),
    }
    return " ".join(text for text, is_so in notes.items() if is_so)
