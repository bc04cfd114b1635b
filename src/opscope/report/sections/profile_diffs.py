"""What got faster or slower between two profiles."""

from collections.abc import Iterator

from opscope.ops.identity import path_name
from opscope.report.page.cards import (
    Axis,
    Card,
    Chart,
    Column,
    Remark,
    Row,
    Section,
    Series,
    Table,
    Tone,
)
from opscope.report.profile_diffs import ProfileDiff, headline
from opscope.report.profiles import NOUNS
from opscope.report.text import command, short_path
from opscope.timing.changes import Change, SectionChanges

_MOST_BARS, _MOST_ROWS = 20, 300
_TONES: dict[str, Tone] = {"slower": "bad", "added": "warn", "faster": "good", "removed": "good"}


def changes_section(found: ProfileDiff) -> Section:
    main, candidate = found.main_section(), short_path(found.candidate)
    parts = sorted(found.sections, key=lambda part: part is not main)
    remarks = [Remark(headline(part), tone=_TONES.get(part.total.verdict)) for part in parts]
    if found.culprit is not None:
        name = path_name(found.culprit)
        show = command("show", candidate, "--by", "op", "--only", f"{name}/*")
        remarks.append(Remark(f"The op that lost the most time is in {name}.", show, name))
    return Section(
        kind="diff",
        title=f"{short_path(found.reference)} against {candidate}",
        remarks=remarks,
        cards=(card for part in parts for card in _cards(part)),
        notices=found.notices,
    )


def _cards(part: SectionChanges) -> Iterator[Card]:
    yield _table(part, "layer")
    layers = part.by["layer"][:_MOST_BARS]
    names = [change.name for change in layers]
    yield Chart(
        title=f"The layers that changed most: {part.name}",
        x=Axis("median per round", "ns"),
        y=Axis("", "name"),
        series=[
            Series(
                "reference", [c.reference_ns for c in layers], names, "bars", names, tone="muted"
            ),
            Series("candidate", [c.candidate_ns for c in layers], names, "bars", names),
        ],
    )
    yield from (_table(part, view) for view in ("kind", "op"))


def _table(part: SectionChanges, view: str) -> Table:
    def row(change: Change) -> Row:
        times = change.reference_ns, change.candidate_ns, change.change_ns
        name = None if view == "kind" else change.name
        cells = change.name, change.verdict, *times, change.ratio
        return Row(cells, name, tone=_TONES.get(change.verdict))

    changes = part.by[view]
    cut = f" Only {_MOST_ROWS} of {len(changes):,} are here." if changes[_MOST_ROWS:] else ""
    return Table(
        title=f"By {NOUNS[view]}: {part.name}",
        note=f"Medians per round; the largest changes beyond the noise come first.{cut}",
        columns=[
            Column(NOUNS[view], "name"),
            Column("verdict", "text"),
            *(Column(title, "ns") for title in ("reference", "candidate")),
            Column("change", "ns", has_bars=True),
            Column("ratio", "ratio"),
        ],
        rows=list(map(row, changes[:_MOST_ROWS])),
    )
