"""`opscope comm measure`."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.cli.comm.flags import typed_flags, unused
from opscope.cli.comm.retyping import flag_words, say_not_run
from opscope.comm.flags import TIME_SOURCES

Replays = Annotated[
    list[Path] | None,
    typer.Option("--replay", help="Fit a cluster too, with the links of this replay. Repeatable."),
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: cuda, if any]")]
Out = Annotated[
    Path | None, typer.Option("-o", "--output", help="A folder, or a .txt or .yaml file.")
]


def measure(
    context: typer.Context,
    replays: Replays = None,
    device: Device = None,
    out: Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Time the model's forward and backward kernels on this device.

    With --comp_filepath, show that compute description instead.
    """
    from opscope.api.workloads.compute_times import compute_file
    from opscope.comm.building import build_job
    from opscope.errors import InputError
    from opscope.formats.aiob import read_compute_times
    from opscope.report.measurements import render_cluster, render_times, times_data
    from opscope.report.text import next_command, short_path

    with answering(as_json) as answer:
        flags = typed_flags(context)
        job = build_job(flags)
        say_not_run(flags, "measure")
        unused(flags, ["enable_visual"], "measure writes no run to draw")
        unused(flags, ["cluster", "compute_time"], "measure times this device")
        if file := flags.get("comp_filepath"):
            if replays or device or out:
                raise InputError(
                    "--comp_filepath is read in place of measuring; "
                    "leave it out, and name the file to write with -o"
                )
            times = read_compute_times(compute_file(file))
            again = next_command("comm", "predict", *flag_words(flags))
            answer.give(times_data(times), [*render_times(times), "", again])

        from opscope.api.workloads.measuring import describe_device

        described = describe_device(job, replays or [], device, out, force)
        lines = [*render_times(described.times), ""]
        if described.cluster and described.cluster_file:
            lines += render_cluster(described.cluster)
            use = {"cluster": short_path(described.cluster_file)}
        elif described.compute_file:
            use = {"comp_filepath": short_path(described.compute_file)}
        flags = {name: value for name, value in flags.items() if name not in TIME_SOURCES} | use
        lines.append(next_command("comm", "predict", *flag_words(flags)))
        data = {name: value for name, value in vars(described).items() if name != "times"}
        answer.give(times_data(described.times) | data, lines)
