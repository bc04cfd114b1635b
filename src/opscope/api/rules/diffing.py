"""The diff of two runs under rules."""

from dataclasses import asdict, astuple, fields
from pathlib import Path

from opscope.api.diffs.kinds import Differ
from opscope.api.runs import open_store
from opscope.precision.drift import Gap, find_drift
from opscope.report.drifts import DriftDiff, render_drift
from opscope.values.diff.search import Request


def _compare(reference: Path, candidate: Path, request: Request) -> DriftDiff:
    runs = open_store(reference), open_store(candidate)
    return DriftDiff(find_drift(*runs, request.only, request.ignore), candidate)


DIFFER = Differ(
    _compare,
    lambda found, limit: (asdict(found.drift), render_drift(found, limit)),
    lambda found: [[field.name for field in fields(Gap)], *map(astuple, found.drift.by_layer)],
)
