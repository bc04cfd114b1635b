"""`opscope comm plan`."""

from typing import Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.cli.comm.drawing import drawn
from opscope.cli.comm.flags import typed_flags, unused
from opscope.cli.comm.retyping import flag_words, say_not_run
from opscope.cli.target import Out
from opscope.comm.flags import TIME_SOURCES

Limit = Annotated[int, typer.Option(min=1, help="How many layouts to list.")]


def plan(
    context: typer.Context,
    limit: Limit = 10,
    out: Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Rank the layouts that fit in memory. What the flags say of the layout is kept."""
    from opscope.api.workloads.planning import changed_flags, plan_flags
    from opscope.api.workloads.predicting import chosen_cluster, save
    from opscope.report.plans import advice, plan_data, render_plan
    from opscope.report.text import next_command
    from opscope.store.folder import check_free

    with answering(as_json) as answer:
        flags = typed_flags(context)
        check_free(out, force)
        say_not_run(flags, "plan")
        unused(flags, TIME_SOURCES, "they hold for one layout; fit a --cluster with comm measure")
        cluster = chosen_cluster(flags)
        found = plan_flags(flags, cluster, limit)

        chosen = flag_words(flags | changed_flags(found.chosen, flags), without=TIME_SOURCES)
        data = plan_data(found, cluster) | {"next": ["comm", "predict", *chosen]}
        folder = save("plan", data, {}, out, force)
        lines = [*render_plan(data), "", *advice(found, flags.get("use_flash_attn", False))]
        lines.append(next_command(*data["next"]))
        view = drawn((data | {"folder": folder}, lines), flags, [folder], folder, force)
        answer.give(*view, exit_code=0 if found.ranked else 1)
