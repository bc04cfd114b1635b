"""Two runs of one model stand side by side in a report. Only a diff says how they differ."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opscope.api.runs import kind_of
from opscope.report.page.cards import Remark, Section, Table
from opscope.report.text import command, short_path

_COMPARABLE = ("dump", "profile", "rules")


def with_diffs_suggested(sources: Sequence[Path], sections: Sequence[Section]) -> list[Section]:
    """Point each run to its diff against the first of its kind that has much the same ops."""
    earlier: list[tuple[Path, str, set[str]]] = []
    suggested = []
    for source, lazy in zip(sources, sections, strict=True):
        section, kind = replace(lazy, cards=list(lazy.cards)), kind_of(source)
        names = _names_in(section) if kind in _COMPARABLE else set()
        alike = (run for run, its, known in earlier if its == kind and _overlap(names, known))
        if (reference := next(alike, source)) != source:
            runs = short_path(reference), short_path(source)
            remark = Remark(f"To see where this differs from {runs[0]}:", command("diff", *runs))
            section = replace(section, remarks=[*section.remarks, remark])
        earlier.append((source, kind, names))
        suggested.append(section)
    return suggested


def _names_in(section: Section) -> set[str]:
    tables = (card for card in section.cards if isinstance(card, Table))
    return {row.name for table in tables for row in table.rows if row.name}


def _overlap(ours: set[str], theirs: set[str]) -> bool:
    return 2 * len(ours & theirs) > min(len(ours), len(theirs))
