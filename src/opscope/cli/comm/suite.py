"""`opscope comm suite`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli.answer import Answer, Force, Json, answering
from opscope.cli.comm import running
from opscope.cli.comm.drawing import drawn
from opscope.cli.comm.flags import typed_flags
from opscope.comm.flags import Flags
from opscope.errors import InputError


def suite(
    context: typer.Context,
    rows: Annotated[str, typer.Option(help="Which rows, as 1-3,8.")] = "1-10",
    nproc: running.Nproc = None,
    compute: running.Compute = None,
    scale: running.Scale = None,
    warm_up: running.WarmUp = 1,
    device: running.Device = None,
    timeout: running.Timeout = 60,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="Gets a run for each row. [default: in opscope-runs/]"),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Generate the ten rows of AICB's suite or, under torchrun or with --nproc, replay them.

    A job's flags apply to every row. On a small machine, try --nproc 2 --scale 0.001.
    """
    from opscope.api.workloads import replaying, suites
    from opscope.comm.replaying.results import summarise
    from opscope.report.replays import render_failure, render_suite
    from opscope.store.run import RunFolder

    with answering(as_json) as answer:
        flags = typed_flags(context)
        folders = suites.row_folders(rows, flags, out, force)
        size = None if flags.get("workload_only") else replaying.launch_size(nproc, flags)
        if size is None:
            for name, value in {"compute": compute, "scale": scale, "device": device}.items():
                if value is not None:
                    raise InputError(f"--{name} is for a replay; add --nproc N, or leave it out")
            _generate(answer, folders, flags, force)
            return
        settings = running.settings_of(flags, compute, scale, warm_up, device, timeout, force)
        tasks = suites.row_tasks(folders, flags, settings, size)
        outcome = replaying.replay(tasks, settings, size, flags)
        with running.speaking_for_all(answer, outcome) as code:
            summaries = [summarise(RunFolder(folder)) for folder in outcome.folders]
            failure = outcome.failure and vars(outcome.failure)
            results = zip(folders, outcome.folders, summaries, strict=False)
            data = [{"row": n, "folder": folder, **vars(each)} for n, folder, each in results]
            scaled = f", scaled by {scale:g}" if scale else ""
            lines = [render_failure(failure)] if failure else []
            lines.append(f"AICB's suite on {size:,} ranks{scaled} (measured; bandwidths in GB/s):")
            lines += render_suite(list(folders), summaries)
            lines += [_report(outcome.folders)] if outcome.folders else []
            view = {"numbers": "measured", "rows": data, "failure": failure}, lines
            answer.give(*drawn(view, flags, outcome.folders, _parent(folders), force), code)


def _generate(answer: Answer, folders: dict[int, Path], flags: Flags, force: bool) -> None:
    from opscope.api.workloads.suites import generate_rows
    from opscope.messages import size_text
    from opscope.report.text import table

    data: list[dict[str, Any]] = []
    rows = []
    for number, generated in generate_rows(folders, flags, force).items():
        job, totals = generated.job, generated.collectives
        data.append({"row": number, "name": job.model.name, **vars(generated)})
        counts = job.layout.world_size, generated.parameters, sum(t.count for t in totals)
        sent = size_text(sum(total.bytes for total in totals))
        rows.append([str(number), job.model.name, job.frame, *(f"{n:,}" for n in counts), sent])
    runs = list(folders.values())
    lines = [
        f"AICB's suite: rank {flags.get('rank', 0)} in one step (predicted):",
        *table(["row", "model", "frame", "ranks", "parameters", "calls", "bytes"], rows, 3),
        _report(runs),
    ]
    view = {"numbers": "predicted", "rows": data}, lines
    answer.give(*drawn(view, flags, runs, _parent(folders), force))


def _parent(folders: dict[int, Path]) -> Path:
    return next(iter(folders.values())).parent


def _report(runs: Sequence[Path]) -> str:
    from opscope.report.text import next_command, short_path

    return next_command("report", *map(short_path, runs))
