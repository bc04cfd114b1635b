"""Where two workloads' collectives differ."""

from collections.abc import Iterator, Sequence

from opscope.comm import tallies
from opscope.ops.identity import path_name
from opscope.report.page.cards import (
    Axis,
    Card,
    Cell,
    Chart,
    Column,
    Remark,
    Row,
    Section,
    Series,
    Table,
    Tone,
    Unit,
)
from opscope.report.text import command, short_path
from opscope.report.workload_diffs import WorkloadDiff, headlines

_SIDES = ("reference", "candidate")


def workload_diff_section(found: WorkloadDiff) -> Section:
    candidate = short_path(found.candidate)
    name = path_name(found.culprit) if found.culprit else None
    tone: Tone = "bad" if found.first else "good"
    return Section(
        kind="diff",
        title=f"{short_path(found.reference)} against {candidate}",
        remarks=[Remark(" ".join(headlines(found)), command("show", candidate), name, tone)],
        cards=_cards(found) if found.rows else (),
        notices=found.notices,
    )


def _cards(found: WorkloadDiff) -> Iterator[Card]:
    yield _table(found)
    labels = [f"{row.op} in {row.group}" for row in found.rows]
    yield _bars("Bytes by collective", labels, found.rows, "bytes", "bytes")
    yield _bars("Count by collective", labels, found.rows, "calls", "number")


def _table(found: WorkloadDiff) -> Table:
    has_times = any(
        None not in (r.reference.duration_ns, r.candidate.duration_ns) for r in found.rows
    )
    units: dict[str, Unit] = {"ranks": "count", "count": "count", "bytes": "bytes"}
    units |= {"time": "ns"} if has_times else {}

    def row(tallied: tallies.Row, label: str, name: str | None, depth: int) -> Row:
        sides = map(_cells, (tallied.reference, tallied.candidate))
        cells = [cell for pair in zip(*sides, strict=True) for cell in pair][: 2 * len(units)]
        return Row([label, *cells], name, depth, "warn" if tallied.differs else None)

    rows = []
    for total in found.rows:
        rows.append(row(total, f"{total.op} in {total.group}", None, 0))
        for part in (p for p in found.by_layer if (p.op, p.group) == (total.op, total.group)):
            name = path_name(part.layer) if part.layer else None
            rows.append(row(part, name or "in no block", name, 1))
    note = f"One steady step of rank {found.rank}. Open a row for its layers."
    if has_times:
        note += " Times are {} and {}, and do not count in the verdict.".format(*found.numbers)
    columns = [Column(f"{side} {what}", unit) for what, unit in units.items() for side in _SIDES]
    return Table(
        title="Collectives", note=note, columns=[Column("op", "name"), *columns], rows=rows
    )


def _cells(tally: tallies.Tally) -> tuple[Cell, ...]:
    return max(tally.group_sizes, default=None), tally.calls, tally.bytes, tally.duration_ns


def _bars(
    title: str, labels: Sequence[str], rows: Sequence[tallies.Row], field: str, unit: Unit
) -> Chart:
    ours, theirs = ([getattr(getattr(row, side), field) for row in rows] for side in _SIDES)
    series = [
        Series("reference", ours, labels, "bars", tone="muted"),
        Series("candidate", theirs, labels, "bars"),
    ]
    return Chart(title=title, x=Axis("", unit), y=Axis("", "text"), series=series)
