"""`opscope comm generate`."""

import gc
import importlib
import sys
from typing import TYPE_CHECKING

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.cli.comm.drawing import drawn
from opscope.cli.comm.flags import typed_flags, unused
from opscope.cli.target import Out
from opscope.comm.flags import TIME_SOURCES, Flags, switched_on

if TYPE_CHECKING:
    from opscope.api.workloads.generating import Generated


def generate(
    context: typer.Context, out: Out = None, force: Force = False, as_json: Json = False
) -> None:
    """Write what a rank computes and sends in a step, with no GPU and no cluster."""
    from opscope.comm.building import build_job

    with answering(as_json) as answer:
        flags = typed_flags(context)
        if not switched_on(flags, ("aiob_enable", "enable_visual")):
            _start_lean()
        from opscope.api.workloads import generating
        from opscope.store.folder import check_free

        job = build_job(flags)
        job.layout.check_rank(flags.get("rank", 0))
        check_free(out, force)
        launcher = ("node_rank", "master_addr", "master_port", "computation_enable")
        unused(flags, launcher, "generate runs nothing; comm replay does")
        unused(flags, ["gpu_type"], "--cluster names the device")
        if "world_size" in flags or "nproc_per_node" not in flags:
            unused(flags, ["nnodes", "nproc_per_node"], "the world size is what counts")
        if source := next(iter(switched_on(flags, TIME_SOURCES)), None):
            unused(flags, ["cluster"], f"--{source} gives the times")
        generated = generating.generate(job, flags, out, force)
        view = vars(generated) | {"numbers": "predicted"}, _render(generated, flags)
        answer.give(*drawn(view, flags, [generated.folder], generated.folder, force))


def _start_lean() -> None:
    """Imports are most of this command's time, and these two steps save a third of it."""
    # pyarrow imports numpy if it can, to no use here.
    if "numpy" not in sys.modules:
        sys.modules["numpy"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("pyarrow")
        finally:
            del sys.modules["numpy"]
        gc.freeze()  # No collection, and above all not that at exit, need walk what is imported.


def _render(generated: "Generated", flags: Flags) -> list[str]:
    from opscope.messages import counted
    from opscope.report.text import duration, next_command, short_path
    from opscope.report.workloads import render_job, render_split, render_totals

    job, folder = generated.job, short_path(generated.folder)
    lines = [*render_job(job, generated.parameters), *render_split(generated.layers_per_chunk), ""]
    if generated.collectives:
        lines.append(f"Rank {generated.rank} in one step (predicted; bytes count full buffers):")
        lines += render_totals(generated.collectives)
    else:
        lines.append("Nothing is sent; give --world_size more than one rank.")
    time = generated.compute_ns
    compute = "" if time is None else f", with {duration(time)} of compute"
    lines += ["", f"{counted(generated.events, 'event')}{compute}"]
    if job.frame == "collective_test":
        ranks = str(job.layout.world_size)
        return [*lines, next_command("comm", "replay", folder, "--nproc", ranks)]
    cluster = flags.get("cluster", "h100")
    return [*lines, next_command("comm", "predict", folder, "--cluster", cluster)]
