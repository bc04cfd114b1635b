"""A tuned model's folder, or an unfinished search, as a section of the page."""

from dataclasses import dataclass, replace
from pathlib import Path

from opscope.api.reports.saved import parsed
from opscope.report.page.cards import Section
from opscope.report.sections.origin import origin_facts
from opscope.report.sections.tuning import search_section, tuning_section
from opscope.report.text import command, short_path
from opscope.tuning import folder as files
from opscope.tuning.outcome import Outcome, SoFar


@dataclass(frozen=True)
class _Tuned:
    report: Outcome
    created: str
    command: list[str]
    hardware: dict[str, object]
    source: str | None


@dataclass(frozen=True)
class _Search:
    so_far: SoFar | None = None


def section_of_tuning(path: Path) -> Section:
    """A search that a budget ended has both files, and is shown as the model that it saved."""
    folder = path if path.is_dir() else path.parent
    if path.name == files.JOURNAL or (path.is_dir() and not files.is_tuned(folder)):
        file, fix = folder / files.JOURNAL, "tune again with --force"
        content = files.read_versioned(file, *files.JOURNAL_FORMAT, fix)
        return search_section(short_path(folder), parsed(_Search, content, file, fix).so_far)
    saved = parsed(_Tuned, files.read_manifest(folder), folder / files.MANIFEST, files.DAMAGED)
    section = tuning_section(saved.report)
    title, (answer, *others) = short_path(folder), section.remarks
    # Only a Hugging Face model can be loaded by a command.
    if saved.source is not None:
        answer = replace(answer, command=command("bench", title))
    facts = [*section.facts, *origin_facts(vars(saved))]
    return replace(section, title=title, remarks=[answer, *others], facts=facts)
