"""The report's sections for a run under rules, and for the saved diff of two."""

from pathlib import Path
from typing import Any

from opscope.api.reports.saved import parsed
from opscope.precision.drift import Drift
from opscope.precision.history import selected, totals_of
from opscope.report.diff_files import AGAIN
from opscope.report.drifts import DriftDiff
from opscope.report.page.cards import Section
from opscope.report.sections.drifts import drift_section
from opscope.report.sections.origin import notices_of, origin_facts
from opscope.report.sections.statistics import statistics_cards, statistics_remarks
from opscope.report.text import short_path
from opscope.store.run import RunFolder


def section_of_statistics(store: RunFolder) -> Section:
    totals, table = totals_of(store), selected(store, ())
    return Section(
        kind="rules",
        title=short_path(store.folder),
        remarks=list(statistics_remarks(totals, table)),
        facts=[("Values logged", f"{totals.rows:,}"), *origin_facts(store.manifest)],
        cards=statistics_cards(table),
        notices=notices_of(store),
    )


def section_of_saved_drift(file: Path, content: dict[str, Any]) -> Section:
    drift = parsed(Drift, content, file, AGAIN)
    return drift_section(parsed(DriftDiff, content | {"drift": drift}, file, AGAIN))
