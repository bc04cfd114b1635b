"""What a path holds, as a section of the page."""

import contextlib
import re
from pathlib import Path

from opscope.api.deferred import defined_in
from opscope.api.runs import kind_of, open_store
from opscope.errors import InputError
from opscope.report.page.cards import Section
from opscope.store.run import RunFolder

# Each a module, imported when it is needed, and its function. What is of no kind here holds values.
_OF_RUNS = {
    "dump": ("dumps.reporting", "section_of_values"),
    "inspect": ("inspections.reporting", "section_of_inspection"),
    "profile": ("profiles.reporting", "section_of_profile"),
    "rules": ("rules.reporting", "section_of_statistics"),
    "harm": ("harms.reporting", "section_of_harms"),
    "workload": ("workloads.reporting", "section_of_workload"),
    "prediction": ("workloads.reporting", "section_of_prediction"),
    "plan": ("workloads.reporting", "section_of_plan"),
}
# These are no runs, so their functions take the path.
_OF_RESULTS = {
    "diff": ("diffs.reporting", "section_of_saved_diff"),
    "tuning": ("tunings.reporting", "section_of_tuning"),
    "bench": ("benches.reporting", "section_of_bench"),
}
# What opscope writes that a report cannot be made from, by how it starts.
_SAVE = "save the diff with `-o diff.json`, and give that"
_LOOKALIKES = {
    rb'\{("kind": "\w+", )?"(verdict|reference)"': f"this is what `diff --json` printed; {_SAVE}",
    rb"name,path,kernel,phase,": f"a diff's table, without its verdict; {_SAVE}",
    rb"<!doctype html>": "a page already; give the runs, and name the page after -o",
}


def section_of_path(path: Path) -> Section:
    if (kind := kind_of(path)) in _OF_RESULTS:
        section: Section = defined_in(*_OF_RESULTS[kind])(path)
        return section
    if kind == "dump":
        _refuse_lookalike(path)
    return section_of_run(open_store(path))


def section_of_run(store: RunFolder) -> Section:
    place = _OF_RUNS.get(str(store.manifest.get("kind")), _OF_RUNS["dump"])
    section: Section = defined_in(*place)(store)
    return section


def _refuse_lookalike(path: Path) -> None:
    start = b""
    with contextlib.suppress(OSError, ValueError):  # Opening it as a run will say what is wrong.
        if path.is_file():
            with path.open("rb") as stream:
                start = stream.read(100)
    for pattern, problem in _LOOKALIKES.items():
        if re.match(pattern, start):
            raise InputError(f"{path}: {problem}")
