"""`opscope.diff` for two profiles."""

from collections.abc import Mapping
from pathlib import Path

from opscope.api.runs import open_store
from opscope.errors import InputError
from opscope.report.diff_files import Out, write_answer
from opscope.report.profile_diffs import ProfileDiff, change_rows, describe_changes
from opscope.store.manifest import MANIFEST, read_json
from opscope.timing.changes import changes_between
from opscope.timing.choice import Wanted


def are_profiles(reference: Path, candidate: Path) -> bool:
    """Raise if just one of them is."""
    is_profile = _is_profile(reference)
    if is_profile != _is_profile(candidate):
        profile, other = (reference, candidate) if is_profile else (candidate, reference)
        open_store(other, salvage=True)  # It may be no run at all.
        raise InputError(
            f"{profile} is a profile, which holds times, and {other} holds values; "
            "give two runs of `opscope profile`, or two of `opscope dump`"
        )
    return is_profile


def diff_profiles(
    reference: Path,
    candidate: Path,
    wanted: Wanted,
    out: Out,
    for_values: Mapping[str, object],
) -> ProfileDiff:
    """`for_values` are the options that only a diff of values has, by name."""
    for option, value in for_values.items():
        if value:
            raise InputError(f"{option} is for values, and these runs are profiles; leave it out")
    stores = (open_store(run, salvage=True) for run in (reference, candidate))
    changes = changes_between(next(stores), next(stores), wanted)
    found = ProfileDiff(**vars(changes))
    write_answer(out, lambda: describe_changes(found, None), change_rows(found))
    return found


def _is_profile(run: Path) -> bool:
    try:
        return read_json(run if run.name == MANIFEST else run / MANIFEST).get("kind") == "profile"
    except InputError:
        return False
