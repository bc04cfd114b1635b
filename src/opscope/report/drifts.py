"""Where two runs under rules drifted apart, as text."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.precision.drift import TOLERANCE, Drift, Gap
from opscope.report.notebook import Displayed
from opscope.report.text import next_command, short_path, table

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

_ROWS = 6


@dataclass(frozen=True, repr=False)
class DriftDiff(Displayed):
    """What `opscope.diff` returns for two runs under rules."""

    drift: Drift
    reference: Path
    candidate: Path

    @property
    def verdict(self) -> str:
        return self.drift.verdict

    @property
    def culprit(self) -> str | None:
        return self.drift.culprit

    @property
    def step(self) -> int | None:
        return self.drift.step

    def __repr__(self) -> str:
        return "\n".join(render_drift(self, _ROWS))

    def _section(self) -> "Section":
        from opscope.report.sections.drifts import drift_section

        return drift_section(self)

    def _records(self) -> pa.Table:
        gaps, names = self.drift.by_layer, [field.name for field in fields(Gap)]
        return pa.table({name: [getattr(gap, name) for gap in gaps] for name in names})


def headline(drift: Drift) -> str:
    if (onset := drift.onset) is None:
        how = "are equal" if drift.verdict == "identical" else f"agree to {TOLERANCE:g}"
        return f"{drift.verdict}: {_compared(drift)} {how}"
    place = f"the {onset.tensor} of {path_name(onset.path)}"
    return f"differs: the runs begin to drift at step {onset.step}, in {place}"


def _compared(drift: Drift) -> str:
    return f"{counted(drift.compared, 'value')} of {counted(drift.steps, 'step')}"


def render_drift(found: DriftDiff, limit: int | None) -> list[str]:
    drift, onset = found.drift, found.drift.onset
    notices = [printable(notice) for notice in drift.notices]
    if onset is None:
        return [headline(drift), *notices]

    rows = limit or max(len(drift.by_layer), len(drift.by_step))
    stride = max(-(-(len(drift.by_step) - 1) // max(rows - 1, 1)), 1)
    layer = path_name(onset.path)
    return [
        printable(headline(drift)),
        *hint(onset),
        "",
        f"The first layers to follow, of {len(drift.by_layer)}:",
        *_table(drift.by_layer[:rows]),
        "",
        "The widest gap, by step:",
        *_table([*drift.by_step[:-1:stride], drift.by_step[-1]]),
        "",
        f"Compared {_compared(drift)}.",
        *notices,
        next_command("show", short_path(found.candidate), "--only", layer),
    ]


def hint(onset: Gap) -> list[str]:
    if onset.tensor in ("activation", "gradient"):
        return ["That tensor comes from outside the layer, so the cause lies before it."]
    if onset.tensor == "weight":
        return ["So the weights began different, or an earlier step updated them differently."]
    return []


def _table(gaps: list[Gap]) -> list[str]:
    header = ("step", "layer", "tensor", "statistic", "reference", "candidate", "gap")
    rows = [
        (
            str(gap.step),
            path_name(gap.path) + ("" if gap.rank is None else f"@rank={gap.rank}"),
            gap.tensor,
            gap.stat,
            f"{gap.reference:.7g}",
            f"{gap.candidate:.7g}",
            f"{gap.difference:.2g}",
        )
        for gap in gaps
    ]
    return table(header, rows, left_columns=4)
