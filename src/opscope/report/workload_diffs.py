"""The difference between two workloads, and its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opscope.comm.comparing import WorkloadChanges
from opscope.comm.tallies import Difference, Row, Tally
from opscope.messages import counted, printable, size_text
from opscope.ops.identity import path_name
from opscope.report.notebook import Displayed
from opscope.report.profiles import more, time_text
from opscope.report.text import table
from opscope.store.events import Event, group_size, members_text

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

_SIDES = ("reference", "candidate")
_EVENT_FIELDS = ("op", "group", "members", "bytes", "dtype", "path", "phase", "micro_batch")


@dataclass(frozen=True, repr=False)
class WorkloadDiff(WorkloadChanges, Displayed):
    """Where two workloads' collectives differ. Printing it shows the tables."""

    def __repr__(self) -> str:
        return "\n".join(render_workload_diff(self, 8))

    def _section(self) -> "Section":
        from opscope.report.sections.workload_diffs import workload_diff_section

        return workload_diff_section(self)

    def _records(self) -> list[dict[str, Any]]:
        return list(map(_flat, [*self.rows, *self.by_layer]))


def headlines(found: WorkloadDiff) -> list[str]:
    if found.first is None:
        calls = sum(row.reference.calls for row in found.rows)
        size = size_text(sum(row.reference.bytes for row in found.rows))
        lines = [f"identical: {counted(calls, 'collective')} and {size} in a steady step."]
    else:
        lines = [f"differs: {_sentence(found.first)}."]
    if len(found.ranks) > 1:
        verb = f"{members_text(found.differing_ranks)} differ" if found.first else "all agree"
        lines.append(f"Of ranks {members_text(found.ranks)}, {verb}. This is rank {found.rank}.")
    return lines


def render_workload_diff(found: WorkloadDiff, limit: int | None) -> list[str]:
    lines = headlines(found)
    if found.rows:
        lines += ["", "In each cell, reference -> candidate:", *_table(found.rows)]
    if found.first and (layers := [row for row in found.by_layer if row.differs]):
        lines += ["", *_table(layers[:limit]), *more(layers, limit)]
    if any(_has_times(row) for row in found.rows):
        lines += ["", "Times are {} -> {}, and do not count in the verdict.".format(*found.numbers)]
    lines += ["", *found.notices[:limit], *more(found.notices, limit)]
    return list(map(printable, lines))


def describe_workload_diff(found: WorkloadDiff, limit: int | None) -> dict[str, Any]:
    def fields(event: Event | None) -> dict[str, Any] | None:
        return event and {name: getattr(event, name) for name in _EVENT_FIELDS}

    layers = sorted(found.by_layer, key=lambda row: not row.differs)
    return {
        "kind": "workload",
        "verdict": found.verdict,
        "culprit": found.culprit,
        **vars(found),
        "numbers": dict(zip(_SIDES, found.numbers, strict=True)),
        "first": found.first and dict(zip(_SIDES, map(fields, found.first), strict=True)),
        "rows": list(map(_flat, found.rows)),
        "by_layer": list(map(_flat, layers[:limit])),
    }


def workload_diff_rows(found: WorkloadDiff) -> Iterator[Sequence[object]]:
    nothing = Tally(0, 0, None, ())
    yield list(_flat(Row("", "", None, nothing, nothing)))
    for row in [*found.rows, *found.by_layer]:
        yield list(_flat(row).values())


def _flat(row: Row) -> dict[str, object]:
    layer = None if row.layer is None else path_name(row.layer)
    flat: dict[str, object] = {"op": row.op, "group": row.group, "layer": layer}
    for side, tally in zip(_SIDES, (row.reference, row.candidate), strict=True):
        flat |= {f"{side}_count": tally.calls, f"{side}_bytes": tally.bytes}
        flat |= {f"{side}_ns": tally.duration_ns}
        flat |= {f"{side}_group_size": max(tally.group_sizes, default=None)}
    return flat | {"differs": row.differs}


def _sentence(first: Difference) -> str:
    (ours, theirs), event = first, first.event
    place = f" at {path_name(event.path)}" if event.path else ""
    what = f"{event.op} in {event.group}{place} ({event.phase})"
    if ours is None or theirs is None:
        return f"only the {_SIDES[ours is None]} has the {what}, of {event.bytes or 0:,} bytes"
    if ours.bytes != theirs.bytes:
        dtypes = [f" of {e.dtype}" * (ours.dtype != theirs.dtype) for e in (ours, theirs)]
        return (
            f"the {what} has {theirs.bytes or 0:,} bytes{dtypes[1]}, and in the reference "
            f"{ours.bytes or 0:,}{dtypes[0]}"
        )
    if group_size(ours) != group_size(theirs):
        return f"the {what} has {group_size(theirs)} ranks, and in the reference {group_size(ours)}"
    return f"the {what} is in {ours.phase} in the reference"


def _has_times(row: Row) -> bool:
    return row.reference.duration_ns is not None and row.candidate.duration_ns is not None


def _table(rows: Sequence[Row]) -> list[str]:
    def both(ours: str, theirs: str) -> str:
        return ours if ours == theirs or not theirs else f"{ours} -> {theirs}" if ours else theirs

    def cells(row: Row) -> dict[str, str]:
        sides = row.reference, row.candidate
        times = (time_text(side.duration_ns or 0) for side in sides)
        return {
            "Op": row.op,
            "Group": row.group,
            "Layer": "" if row.layer is None else path_name(row.layer),
            "Ranks": both(*("/".join(map(str, side.group_sizes)) for side in sides)),
            "Count": both(*(f"{side.calls:,}" for side in sides)),
            "Bytes": both(*(f"{side.bytes:,}" for side in sides)),
            "Time": " -> ".join(times) if _has_times(row) else "",
        }

    filled = list(map(cells, rows))
    header = [name for name in filled[0] if any(row[name] for row in filled)]
    return table(
        header, [[row[name] for name in header] for row in filled], 2 + ("Layer" in header)
    )
