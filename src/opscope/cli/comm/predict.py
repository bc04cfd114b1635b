"""`opscope comm predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.cli.comm.drawing import drawn
from opscope.cli.comm.flags import typed_flags, unused
from opscope.cli.comm.retyping import flag_words, say_not_run
from opscope.cli.target import Out
from opscope.comm.flags import TIME_SOURCES, Flags

if TYPE_CHECKING:
    from opscope.comm.job import Job

Workload = Annotated[
    Path | None, typer.Argument(help="A stored workload, in place of the flags that describe one.")
]


def predict(
    context: typer.Context,
    workload: Workload = None,
    out: Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Predict a step's time and memory on a cluster, by simulating its events."""
    from opscope.api.workloads import predicting
    from opscope.messages import printable
    from opscope.report.predictions import hints, prediction_data, render_prediction
    from opscope.report.text import command, next_command, short_path
    from opscope.store.folder import check_free

    with answering(as_json) as answer:
        flags = typed_flags(context)
        check_free(out, force)
        if workload is None:
            say_not_run(flags, "predict")
            predicted = predicting.predict_flags(flags)
        else:
            idle = [n for n in flags if n not in ("cluster", "enable_visual", *TIME_SOURCES)]
            unused(flags, idle, f"{workload} describes the job")
            predicted = predicting.predict_stored(workload, flags)

        found, cluster, job, source = predicted
        data = prediction_data(found, cluster, job)
        data |= {"compute_times": source, "job": job and job.as_dict()}
        data["next"] = _next(None if workload else job, workload, flags)
        folder = predicting.save("prediction", data, found.timelines, out, force)
        lines = [*render_prediction(data), ""]
        if job and not workload:
            is_open = not flags.keys() & {"virtual_stages", *TIME_SOURCES}
            lines += hints(job, predicting.interleaved(predicted) if is_open else None)
        if job and job.layout.pp > 1 and not flags.get("enable_visual"):
            lines.append(printable(f"To see its schedule: {command('report', short_path(folder))}"))
        view = data | {"folder": folder}, [*lines, next_command(*data["next"])]
        answer.give(*drawn(view, flags, [folder], folder, force))


def _next(job: "Job | None", workload: Path | None, flags: Flags) -> list[str]:
    from opscope.comm.predicting.layouts import Choice

    if job is None:
        return ["comm", "replay", str(workload), "--nproc", "2", "--scale", "0.01"]
    if job.frame == "collective_test":
        ranks = str(job.layout.world_size)
        return ["comm", "replay", *flag_words(flags, without=["cluster"]), "--nproc", ranks]
    flags = flags | {"global_batch": job.global_batch}
    return ["comm", "plan", *flag_words(flags, without=[*Choice._fields, *TIME_SOURCES])]
