"""`opscope.diff` for two results of `opscope bench`."""

from pathlib import Path
from typing import Any

from opscope.api.diffs.kinds import Differ
from opscope.report.benches import BenchDiff, describe_gains, gain_rows, render_gains
from opscope.report.text import next_command
from opscope.tuning.bench.gains import compare_results
from opscope.tuning.bench.results import read_results


def _compare(reference: Path, candidate: Path, _: object) -> BenchDiff:
    before, after = read_results(reference), read_results(candidate)
    return BenchDiff(before, after, *compare_results(before, after))


def _view(found: BenchDiff, _: int | None) -> tuple[dict[str, Any], list[str]]:
    follow_up = next_command("profile", "--model", found.candidate.model)
    return describe_gains(found), [*render_gains(found), follow_up]


DIFFER = Differ(_compare, _view, gain_rows)
