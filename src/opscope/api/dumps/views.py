"""`opscope show` for a run that holds values: its statistics, or the answer of --until-nan."""

from collections.abc import Sequence

from opscope.api.show_kinds import View
from opscope.messages import say
from opscope.ops.selector import Selector
from opscope.report.dumps import render_listing
from opscope.report.nans import render_outcome
from opscope.report.text import next_command, short_path
from opscope.store.run import RunFolder
from opscope.values.listing import list_tensors
from opscope.values.nan.outcome import outcome_of


def view_of_values(store: RunFolder, only: Sequence[Selector], limit: int) -> View:
    outcome = None if only else outcome_of(store)
    listing = list_tensors(store, only, limit or None, outputs_only=not only)
    for notice in store.notices():
        say(notice)
    if outcome is not None:
        return vars(outcome), list(render_outcome(outcome))
    lines = render_listing(listing) if listing.rows else ["This run holds no outputs."]
    folder = short_path(store.folder)
    if only:
        lines.append(next_command("export", folder, "--format", "atb"))
    elif listing.rows:
        lines.append(next_command("show", folder, "--only", listing.rows[-1]["op"]))
    return vars(listing) | {"notices": store.notices()}, lines
