"""The results of `opscope bench`, or a saved diff of two, as a section of the page."""

from pathlib import Path
from typing import Any

from opscope.api.reports.saved import parsed
from opscope.report.diff_files import AGAIN
from opscope.report.page.cards import Section
from opscope.report.sections.benches import Compared, bench_section, gains_section
from opscope.report.text import short_path
from opscope.tuning.bench.results import read_results


def section_of_bench(path: Path) -> Section:
    return bench_section(short_path(path), read_results(path))


def section_of_saved_gains(file: Path, content: dict[str, Any]) -> Section:
    return gains_section(short_path(file), parsed(Compared, content, file, AGAIN))
