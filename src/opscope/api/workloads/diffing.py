"""`opscope.diff` for two workloads."""

from pathlib import Path
from typing import Any

from opscope.api.diffs.kinds import Differ
from opscope.api.runs import open_workload
from opscope.comm.comparing import compare_workloads
from opscope.report.text import next_command, short_path
from opscope.report.workload_diffs import (
    WorkloadDiff,
    describe_workload_diff,
    render_workload_diff,
    workload_diff_rows,
)
from opscope.values.diff.search import Request


def _compare(reference: Path, candidate: Path, request: Request) -> WorkloadDiff:
    runs = open_workload(reference), open_workload(candidate)
    return WorkloadDiff(**vars(compare_workloads(*runs, request.only, request.ignore)))


def _view(found: WorkloadDiff, limit: int | None) -> tuple[dict[str, Any], list[str]]:
    follow_up = next_command("show", short_path(found.candidate))
    return describe_workload_diff(found, limit), [*render_workload_diff(found, limit), follow_up]


DIFFER = Differ(_compare, _view, workload_diff_rows)
