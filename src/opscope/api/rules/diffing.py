"""The diff of two runs under rules."""

from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Any

from opscope.api.diffs.kinds import Differ
from opscope.api.runs import open_store
from opscope.precision.drift import Gap, find_drift
from opscope.report.drifts import DriftDiff, render_drift
from opscope.values.diff.search import Request


def _compare(reference: Path, candidate: Path, request: Request) -> DriftDiff:
    runs = open_store(reference), open_store(candidate)
    return DriftDiff(find_drift(*runs, request.only, request.ignore), reference, candidate)


def _view(found: DriftDiff, limit: int | None) -> tuple[dict[str, Any], list[str]]:
    runs = {"kind": "rules", "reference": found.reference, "candidate": found.candidate}
    return runs | asdict(found.drift), render_drift(found, limit)


DIFFER = Differ(
    _compare,
    _view,
    lambda found: [[field.name for field in fields(Gap)], *map(astuple, found.drift.by_layer)],
)
