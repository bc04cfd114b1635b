"""`opscope show`."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Json, answering


def show(
    run: Annotated[Path, typer.Argument(help="A run's folder, or an ATB dump.")],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show these ops, with their inputs and parameters."),
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="Rows to show; 0 for all.")] = 40,
    as_json: Json = False,
) -> None:
    """List the ops of a run with their outputs' statistics, or repeat --until-nan's answer."""
    from opscope.api.runs import open_store
    from opscope.messages import say
    from opscope.ops.selector import parse_selectors
    from opscope.report.dumps import render_listing
    from opscope.report.nans import render_outcome
    from opscope.report.text import next_command
    from opscope.values.listing import list_tensors
    from opscope.values.nan.outcome import outcome_of

    with answering(as_json) as answer:
        selectors = parse_selectors(only or ())
        store = open_store(run)
        outcome = None if only else outcome_of(store)
        listing = list_tensors(store, selectors, limit or None, outputs_only=not only)
        for notice in store.notices():
            say(notice)
        if outcome is not None:
            answer.give(vars(outcome), render_outcome(outcome))
        lines = render_listing(listing) if listing.rows else ["This run holds no outputs."]
        if only:
            lines.append(next_command("export", str(run), "--format", "atb"))
        elif listing.rows:
            lines.append(next_command("show", str(run), "--only", listing.rows[-1]["op"]))
        answer.give(vars(listing) | {"notices": store.notices()}, lines)
