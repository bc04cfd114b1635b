"""The report's section for what `opscope diff -o` saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opscope.api.deferred import defined_in
from opscope.api.reports.saved import parsed
from opscope.errors import InputError
from opscope.inputs.words import shown
from opscope.report.diff_files import AGAIN, answer_file, read_answer
from opscope.report.page.cards import Section
from opscope.report.sections.diffs import diff_section
from opscope.values.diff.outcome import Outcome

# Each a module, imported when it is needed, and its function. A diff of values has no kind.
_OF_KINDS = {
    "profile": ("profiles.reporting", "section_of_saved_changes"),
    "bench": ("benches.reporting", "section_of_saved_gains"),
    "rules": ("rules.reporting", "section_of_saved_drift"),
    "workload": ("workloads.saved_diffs", "section_of_saved_workload_diff"),
}
# What only the search needed, and what an early file lacks.
_UNSAVED = {"candidate_has_values": False, "unsettled_round": None}
_UNSAVED_EARLY: dict[str, Any] = {"modules": [], "output_errors": {}}


@dataclass(frozen=True)
class _Sides:
    settle_with: str | None
    reference: str | None = None
    candidate: str | None = None


def section_of_saved_diff(path: Path) -> Section:
    file = answer_file(path)
    content = read_answer(file)
    if (kind := content.get("kind")) is None:
        return _section_of_values(file, content)
    if str(kind) not in _OF_KINDS:
        raise InputError(f"{file}: a diff of an unknown kind, {shown(kind)}; upgrade opscope")
    section: Section = defined_in(*_OF_KINDS[kind])(file, content)
    return section


def _section_of_values(file: Path, content: dict[str, Any]) -> Section:
    outcome = parsed(Outcome, _UNSAVED_EARLY | content | _UNSAVED, file, AGAIN)
    return diff_section(outcome, **vars(parsed(_Sides, content, file, AGAIN)))
