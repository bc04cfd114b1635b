"""`opscope.diff` for two profiles."""

from pathlib import Path

from opscope.api.diffs.kinds import Differ
from opscope.api.profiles.views import view_of_changes
from opscope.api.runs import open_store
from opscope.report.profile_diffs import ProfileDiff, change_rows
from opscope.timing.changes import changes_between
from opscope.timing.choice import Wanted
from opscope.values.diff.search import Request


def _compare(reference: Path, candidate: Path, request: Request) -> ProfileDiff:
    before, after = (open_store(run, salvage=True) for run in (reference, candidate))
    changes = changes_between(before, after, Wanted(request.only, request.ignore))
    return ProfileDiff(**vars(changes))


DIFFER = Differ(_compare, view_of_changes, change_rows)
