"""`opscope show` for a run under rules, and for the harm of a recipe."""

from collections.abc import Sequence
from dataclasses import asdict

from opscope.api.harms.stored import read_harms
from opscope.api.show_kinds import View
from opscope.messages import say
from opscope.ops.selector import Selector
from opscope.precision.history import selected, series_of, totals_of
from opscope.report.harms import render_harms
from opscope.report.rules import render_series, render_totals
from opscope.report.text import next_command, short_path
from opscope.store.run import RunFolder


def view_of_statistics(store: RunFolder, only: Sequence[Selector], limit: int) -> View:
    totals, series = totals_of(store), series_of(selected(store, only))
    for notice in totals.notices:
        say(notice)
    lines = render_totals(totals)
    if series:
        lines += ["", *render_series(series, limit or None)]
        lines.append(next_command("diff", "REFERENCE_RUN", short_path(store.folder)))
    return asdict(totals) | {"series": series[: limit or None]}, lines


def view_of_harms(store: RunFolder, limit: int) -> View:
    harms = read_harms(store.folder, short_path(store.folder))
    return vars(harms), render_harms(harms, limit or None)
