"""`opscope show`."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Json, answering
from opscope.cli.options import By, Depth, Limit, WarmUp, repeated


def show(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, an ATB dump, or a workload file.")
    ],
    only: Annotated[
        list[str] | None, repeated("NAME", "Just these ops; in a dump, with their inputs.")
    ] = None,
    depth: Depth = None,
    by: By = None,
    warm_up: WarmUp = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Of a sweep, just the run with N threads.")
    ] = None,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """Show a run of any kind: values, a profile, statistics, a workload, a prediction or a plan."""
    from opscope.api.runs import open_store
    from opscope.api.show_kinds import view_of_run
    from opscope.ops.selector import parse_selectors

    with answering(as_json) as answer:
        selectors = parse_selectors(only or ())
        view = view_of_run(
            open_store(run),
            only=selectors,
            depth=depth,
            limit=limit,
            by=by,
            warm_up=warm_up,
            threads=threads,
        )
        answer.give(*view)
