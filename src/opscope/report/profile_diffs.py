"""The difference between two profiles, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from opscope.messages import counted, printable
from opscope.ops.selector import parse_selector
from opscope.report.notebook import Displayed
from opscope.report.page.cards import Section
from opscope.report.plain import plain
from opscope.report.profiles import NOUNS, more, time_text
from opscope.report.text import table
from opscope.timing.changes import MIN_ROUNDS, Change, Changes, SectionChanges, Verdict


@dataclass(frozen=True, repr=False)
class ProfileDiff(Changes, Displayed):
    """What got faster or slower. Printing it shows the tables."""

    def __repr__(self) -> str:
        return "\n".join(render_changes(self, 8))

    def _section(self) -> Section:
        from opscope.report.sections.profile_diffs import changes_section

        return changes_section(self)

    def _records(self) -> list[dict[str, Any]]:
        header, *rows = change_rows(self)
        return [dict(zip(map(str, header), row, strict=True)) for row in rows]

    @property
    def verdict(self) -> Verdict:
        """Of a whole round: `faster`, `slower`, `same`, or `unknown` with too few rounds."""
        return self.main_section().total.verdict

    @property
    def culprit(self) -> str | None:
        """The path of the op that lost the most time, if any did."""
        ops = (change for section in self.sections for change in section.by["op"])
        slower = [change for change in ops if change.is_change and change.change_ns > 0]
        worst = max(slower, key=lambda change: change.change_ns, default=None)
        return None if worst is None else parse_selector(worst.name).path

    def main_section(self) -> SectionChanges:
        def weight(section: SectionChanges) -> tuple[bool, bool, float]:
            total = section.total
            time_ns = total.candidate_ns * section.candidate_rounds
            return total.verdict != "unknown", total.is_change, time_ns

        return max(self.sections, key=weight)


def describe_changes(found: ProfileDiff, limit: int | None) -> dict[str, Any]:
    sections = [
        vars(section) | {"by": {view: rows[:limit] for view, rows in section.by.items()}}
        for section in found.sections
    ]
    answer = {"kind": "profile", "verdict": found.verdict, "culprit": found.culprit}
    return dict(plain(answer | vars(found) | {"sections": sections}))


def change_rows(found: ProfileDiff) -> Iterator[list[object]]:
    """Yield a header, and then every row of every table."""
    yield ["section", "by", *(field.name for field in fields(Change))]
    for section in found.sections:
        for view, changes in {"round": [section.total], **section.by}.items():
            yield from ([section.name, view, *vars(change).values()] for change in changes)


def render_changes(found: ProfileDiff, limit: int | None) -> list[str]:
    main = found.main_section()
    others = [section for section in found.sections if section is not main]
    lines = [headline(section) for section in (main, *others)]
    for section in (main, *others):
        if (rest := section.between_ops) and rest.is_change and section.total.is_change:
            lines.append(f"Between the ops of {section.name}: {' to '.join(_times(rest))}.")
    for view in ("kind", "layer", "op"):
        lines += _table(main, view, limit)
    for section in others:
        lines += _table(section, "kind", limit and min(limit, 3))
    notes = [f"{notice[0].upper()}{notice[1:]}." for notice in found.notices]
    notes.append("Times are medians per round, ± half the distance between the quartiles.")
    return [*map(printable, [*lines, "", *notes])]


def headline(section: SectionChanges) -> str:
    total = section.total
    fewest = min(section.reference_rounds, section.candidate_rounds)
    ratio = total.ratio or 1
    verdict = {
        "slower": f"is {ratio:.2f}x slower",
        "faster": f"is {1 / ratio:.2f}x faster",
        "unknown": f"cannot be told from noise with {counted(fewest, 'round')} ({MIN_ROUNDS} do)",
    }.get(total.verdict, "did not change beyond the noise")
    before, after = _times(total)
    cold = " (warm-up)" if section.is_warm_up else ""
    rounds = f"over {section.reference_rounds:,} and {section.candidate_rounds:,} rounds"
    tail = "" if total.verdict == "unknown" else f", {rounds}"
    return f"{section.name.capitalize()}{cold} {verdict}: {before} to {after}{tail}."


def _table(section: SectionChanges, view: str, limit: int | None) -> list[str]:
    changes = [change for change in section.by[view] if change.is_change]
    if not changes and section.total.verdict == "unknown" and view == "kind":
        changes = section.by[view]  # The largest differences are all that there is to show.
    if not changes:
        return []
    rows = [
        [
            change.name,
            change.verdict,
            *_times(change),
            ("+" if change.change_ns > 0 else "") + time_text(change.change_ns),
            f"{change.ratio:.2f}x" if change.ratio else "-",
        ]
        for change in changes[:limit]
    ]
    header = [f"{section.name} by {NOUNS[view]}", "", "reference", "candidate", "change", "ratio"]
    return ["", *table(header, rows, left_columns=2), *more(changes, limit)]


def _times(change: Change) -> list[str]:
    sides = (
        (change.reference_ns, change.reference_spread_ns),
        (change.candidate_ns, change.candidate_spread_ns),
    )
    return [
        "-" if not ns else time_text(ns) + (f" ±{spread_ns / ns:.0%}" if spread_ns else "")
        for ns, spread_ns in sides
    ]
