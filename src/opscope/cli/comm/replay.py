"""`opscope comm replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.cli.comm import running
from opscope.cli.comm.drawing import drawn
from opscope.cli.comm.flags import typed_flags
from opscope.cli.target import Out
from opscope.comm.flags import SECTIONS
from opscope.errors import InputError

_FOR_ANY_SOURCE = {
    "epoch_num",
    *(flag.name for title in ("Compute times", "AICB's launcher") for flag in SECTIONS[title]),
}


def replay(
    context: typer.Context,
    workload: Annotated[
        Path | None,
        typer.Argument(help="A run, AICB's CSV or SimAI's text. Or describe a job with flags."),
    ] = None,
    nproc: running.Nproc = None,
    compute: running.Compute = None,
    scale: running.Scale = None,
    warm_up: running.WarmUp = 1,
    device: running.Device = None,
    timeout: running.Timeout = 60,
    out: Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a workload's collectives for real, and report their times and bandwidths.

    Launch it with torchrun, on one machine or many, or give --nproc. --epoch_num is how many steps
    are measured.
    """
    from opscope.api.workloads import replay_tasks, replaying
    from opscope.api.workloads.views import view_of_workload
    from opscope.report.replays import render_failure
    from opscope.store.folder import check_free
    from opscope.store.run import RunFolder

    with answering(as_json) as answer:
        flags = typed_flags(context)
        if flags.get("workload_only"):
            raise InputError("--workload_only replays nothing; use `opscope comm generate`")
        settings = running.settings_of(flags, compute, scale, warm_up, device, timeout, force)
        size = replaying.launch_size(nproc, flags)
        if size is None:
            raise InputError("no ranks to run on; add --nproc N, or launch it with torchrun")
        if workload is None:
            task = replay_tasks.task_of_flags(flags, settings, size)
        elif others := sorted(set(flags) - _FOR_ANY_SOURCE):
            raise InputError(f"--{others[0]} describes a job, and so does {workload}; give one")
        else:
            task = replay_tasks.task_of_file(workload, flags, settings, size)
        check_free(out, force)
        outcome = replaying.replay([replace(task, out=out)], settings, size, flags)
        with running.speaking_for_all(answer, outcome) as code:
            if not outcome.folders and outcome.failure:
                failure = vars(outcome.failure)
                answer.give({"failure": failure}, [render_failure(failure)], code)
            folder = outcome.folders[0]
            view = view_of_workload(RunFolder(folder))
            answer.give(*drawn(view, flags, [folder], folder, force), code)
