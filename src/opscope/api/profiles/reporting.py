"""A profile, or a saved diff of two, as a section of the page."""

from pathlib import Path
from typing import Any

from opscope.api.reports.saved import parsed
from opscope.errors import InputError
from opscope.report.diff_files import AGAIN
from opscope.report.page.cards import Section
from opscope.report.profile_diffs import ProfileDiff
from opscope.report.sections.profile_diffs import changes_section
from opscope.report.sections.profiles import profile_section
from opscope.store.folder import sweep_runs
from opscope.store.run import RunFolder
from opscope.timing.choice import Wanted
from opscope.timing.scaling import scaling_of
from opscope.timing.sections import GROUPINGS, Profile
from opscope.timing.summary import summarise


def section_of_profile(store: RunFolder) -> Section:
    profile = Profile(store, Wanted())
    others = [Profile(RunFolder(folder), Wanted()) for folder in sweep_runs(store.folder)]
    scaling = scaling_of(store.folder, [*others, profile], "layer") if others else None
    return profile_section(profile, summarise(profile, ("kind", "layer")), scaling)


def section_of_saved_changes(file: Path, content: dict[str, Any]) -> Section:
    found = parsed(ProfileDiff, content, file, AGAIN)
    if not found.sections or any(set(GROUPINGS) - part.by.keys() for part in found.sections):
        raise InputError(f"{file}: it is damaged at sections (a table is missing); {AGAIN}")
    return changes_section(found)
