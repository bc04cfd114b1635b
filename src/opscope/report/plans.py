"""A plan as JSON, and that as text."""

from collections.abc import Iterator

from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.planning import Plan
from opscope.messages import counted, printable, size_text
from opscope.report.predictions import (
    DEGREES,
    Data,
    fit_text,
    layout_data,
    layout_text,
    memory_data,
    memory_table,
    prediction_data,
    seconds_text,
)
from opscope.report.text import table

# Each a column's title, and its key in a layout.
CHOICES = {
    "tp": DEGREES["tp"],
    "pp": DEGREES["pp"],
    "chunks": DEGREES["virtual_stages"],
    "cp": DEGREES["cp"],
    "ep": DEGREES["ep"],
    "dp": DEGREES["dp"],
    "micro-batch": "micro_batch",
    "recompute": "recompute",
}


def plan_data(plan: Plan, cluster: Cluster) -> Data:
    capacity = cluster.device.memory_bytes
    data = {
        "numbers": "predicted",
        "cluster": cluster.name,
        "capacity_bytes": capacity,
        "candidates": plan.candidates,
        "simulated": plan.simulated,
        "is_complete": plan.skipped_s is None,
        "skipped_s": plan.skipped_s,
        "layouts": [prediction_data(found, cluster, job) for job, found in plan.ranked],
    }
    if plan.smallest:
        job, memory = plan.smallest
        over = {"over_bytes": memory.total - capacity}
        data["smallest"] = layout_data(job) | memory_data(memory, cluster) | over
    return data


def render_plan(data: Data, limit: int = 0) -> Iterator[str]:
    """With a `limit` of 0, every row is shown."""
    yield from (*verdict(data), "")
    if "smallest" in data:
        yield from memory_table(data["smallest"])
        return
    rows = [_row(layout) for layout in data["layouts"][: limit or None]]
    yield from table((*CHOICES, "step", "memory", "MFU", "bubble", "exposed"), rows, left_columns=0)


def verdict(data: Data) -> Iterator[str]:
    layouts = counted(data["candidates"], "layout")
    if smallest := data.get("smallest"):
        yield printable(f"None of {layouts} fits on {data['cluster']}.")
        yield f"The smallest is {layout_text(smallest)}."
        yield fit_text(smallest)
        return

    best, rest = data["layouts"][0], ""
    if not data["is_complete"]:
        rest = f"; the rest take over {seconds_text(data['skipped_s'])} or are too large"
    elif data["simulated"] < data["candidates"]:
        rest = "; the rest are too slow or too large"
    yield printable(f"Fastest on {data['cluster']}: {layout_text(best)}")
    yield (
        f"Predicted step: {seconds_text(best['step_s'])} for a global batch of "
        f"{best['global_batch']:,}. Simulated {data['simulated']:,} of {layouts}{rest}."
    )


def advice(plan: Plan, typed_flash: bool) -> Iterator[str]:
    """Name what would help, and is not for `plan` to choose."""
    job = plan.chosen
    if plan.smallest:
        yield f"What would help: {', '.join([*_savings(job), 'a larger --world_size'])}."
    elif job.frame == "Megatron" and job.layout.cp > 1 and not typed_flash:
        yield "Only layouts with cp have flash attention here; --use_flash_attn gives it to all."


def _savings(job: Job) -> list[str]:
    if job.frame == "Megatron":
        savings = {
            "--use-distributed-optimizer": job.distributed_optimizer,
            "--enable_sequence_parallel": job.sequence_parallel,
            "--use_flash_attn": job.flash_attention,
        }
        return [flag for flag, is_on in savings.items() if not is_on]
    if job.frame == "DeepSpeed" and job.zero.stage < 3:
        return ["--zero_stage 3"]
    return ["--frame FSDP"] if job.frame == "DDP" else []


def _row(layout: Data) -> list[str]:
    exposed = layout["exposed_communication_s"] / layout["step_s"]
    return [
        *(str(layout[key]) for key in CHOICES.values()),
        seconds_text(layout["step_s"]),
        size_text(layout["memory_bytes"]),
        *(f"{share:.1%}" for share in (layout["mfu"], layout["bubble_share"], exposed)),
    ]
