"""Reading back the saved diff of two workloads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel

from opscope.api.reports.saved import parsed
from opscope.comm.tallies import Difference, Row, Tally
from opscope.ops.identity import ROOT_NAME
from opscope.report.diff_files import AGAIN
from opscope.report.page.cards import Section
from opscope.report.sections.workload_diffs import workload_diff_section
from opscope.report.workload_diffs import WorkloadDiff
from opscope.store.events import Event


@dataclass(frozen=True)
class _Row:
    op: str
    group: str
    layer: str | None
    reference_count: int
    reference_bytes: int
    reference_ns: int | None
    reference_group_size: int | None
    candidate_count: int
    candidate_bytes: int
    candidate_ns: int | None
    candidate_group_size: int | None

    def restored(self) -> Row:
        layer = self.layer and ("" if self.layer == ROOT_NAME else unquote(self.layer))
        return Row(self.op, self.group, layer, self._tally("reference"), self._tally("candidate"))

    def _tally(self, side: str) -> Tally:
        fields = ("count", "bytes", "ns", "group_size")
        count, size, duration_ns, ranks = (getattr(self, f"{side}_{field}") for field in fields)
        return Tally(count, size, duration_ns, (ranks,) if ranks else ())


@dataclass(frozen=True)
class _Numbers:
    reference: str
    candidate: str


@dataclass(frozen=True)
class _First:
    reference: Event | None
    candidate: Event | None

    def __post_init__(self) -> None:
        if self.reference is None and self.candidate is None:
            raise ValueError("it names no collective")


class _Saved(BaseModel):
    reference: Path
    candidate: Path
    numbers: _Numbers
    ranks: list[int]
    differing_ranks: list[int]
    rank: int
    rows: list[_Row]
    by_layer: list[_Row]
    first: _First | None
    notices: list[str]


def section_of_saved_workload_diff(file: Path, content: dict[str, Any]) -> Section:
    saved = parsed(_Saved, content, file, AGAIN)
    restored: dict[str, Any] = {
        "numbers": (saved.numbers.reference, saved.numbers.candidate),
        "rows": [row.restored() for row in saved.rows],
        "by_layer": [row.restored() for row in saved.by_layer],
        "first": saved.first and Difference(saved.first.reference, saved.first.candidate),
    }
    return workload_diff_section(WorkloadDiff(**(vars(saved) | restored)))
