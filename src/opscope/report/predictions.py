"""A prediction as JSON, and that as text, so that a stored one reads as it did when it was made."""

from collections.abc import Iterator
from typing import Any

from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.layouts import Choice
from opscope.comm.predicting.memory import Memory
from opscope.comm.predicting.planning import Ranked
from opscope.comm.predicting.prediction import Prediction
from opscope.messages import counted, printable, size_text
from opscope.report.text import table

Data = dict[str, Any]

DEGREES = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_model_parallel",
    "virtual_stages": "virtual_stages",
}
_LONG_SEQUENCE = 2048
# A part of a step that is not worth a row.
NEGLIGIBLE = 5e-4


def prediction_data(found: Prediction, cluster: Cluster, job: Job | None) -> Data:
    step_s = found.step_s
    tflops = found.model_flops / step_s / 1e12 if found.model_flops and step_s else None
    return {
        "numbers": "predicted",
        "cluster": cluster.name,
        "step_s": step_s,
        "tokens_per_s": _tokens(job) / step_s if job and tflops else None,
        "tflops_per_device": tflops,
        "mfu": tflops and tflops / cluster.device.peak_tflops,
        "rank": found.rank,
        "compute_s": found.compute_s,
        "exposed_communication_s": sum(found.exposed_s.values()),
        "exposed_by_group_s": found.exposed_s,
        "bubble_s": found.bubble_s,
        "bubble_share": found.bubble_s / step_s if step_s else 0.0,
        **memory_data(found.memory, cluster),
        **(layout_data(job) if job else {}),
    }


def memory_data(memory: Memory | None, cluster: Cluster) -> Data:
    return {
        "memory_bytes": memory and memory.total,
        "memory": memory and vars(memory),
        "capacity_bytes": cluster.device.memory_bytes,
        "fits": memory and memory.total <= cluster.device.memory_bytes,
    }


def layout_data(job: Job) -> Data:
    return {
        "frame": job.frame,
        "world_size": job.layout.world_size,
        **Choice.of(job)._asdict(),
        "data_parallel_size": job.layout.dp,
        "global_batch": job.global_batch,
    }


def render_prediction(data: Data) -> Iterator[str]:
    yield step_text(data)
    if data["memory"]:
        yield fit_text(data)
    yield printable(setting_text(data))
    parts = step_parts(data).items()
    rows = [(name, seconds_text(s), f"{s / data['step_s']:.1%}") for name, s in parts]
    yield ""
    yield from table((f"rank {data['rank']}", "time", "share"), rows, left_columns=1)
    if data["memory"]:
        yield ""
        yield from memory_table(data)


def step_text(data: Data) -> str:
    text = f"Predicted step: {seconds_text(data['step_s'])}"
    if not data["mfu"]:
        return text
    return (
        f"{text}, MFU {data['mfu']:.1%}, {data['tflops_per_device']:.3g} TFLOP/s a device, "
        f"{data['tokens_per_s']:,.0f} tokens/s"
    )


def setting_text(data: Data) -> str:
    where = f"{layout_text(data)} on " if "frame" in data else "On "
    return f"{where}{data['cluster']}; compute times {data['compute_times']}."


def step_parts(data: Data) -> dict[str, float]:
    """In seconds."""
    parts = {"compute": data["compute_s"]}
    parts |= {f"exposed {g} communication": s for g, s in data["exposed_by_group_s"].items()}
    parts["pipeline bubble" if "frame" in data else "waiting for other ranks"] = data["bubble_s"]
    return {name: s for name, s in parts.items() if s > NEGLIGIBLE * data["step_s"]}


def hints(job: Job, interleaved: Ranked | None) -> Iterator[str]:
    """Name the defaults that cost much, and that a real run would seldom keep."""
    if interleaved:
        chunks, step_s = interleaved.job.layout.virtual_stages, interleaved.prediction.step_s
        yield f"This is plain 1F1B; --virtual-stages {chunks} makes it {seconds_text(step_s)}."
    if job.frame == "Megatron" and not job.flash_attention and job.seq_length > _LONG_SEQUENCE:
        yield "Attention writes out all its scores. With --use_flash_attn, it keeps none."


def seconds_text(seconds: float) -> str:
    for unit, per_s in (("us", 1e6), ("ms", 1e3)):
        if seconds * per_s < 999.5:
            return f"{seconds * per_s:.3g} {unit}"
    return f"{seconds:,.2f} s"


def layout_text(data: Data) -> str:
    title = f"{data['frame']}, {counted(data['world_size'], 'rank')}"
    if data["frame"] == "collective_test":
        return title
    parts = [f"{name}={data[key]}" for name, key in DEGREES.items() if data[key] > 1]
    parts += [f"{key}={data[key]}" for key in ("micro_batch", "recompute")]
    return f"{title} ({' '.join(parts)})"


def fit_text(data: Data) -> str:
    needed, capacity = data["memory_bytes"], data["capacity_bytes"]
    text = f"Predicted memory: {size_text(needed)} of {size_text(capacity)}"
    return text if data["fits"] else f"{text}; it does NOT fit, by {size_text(needed - capacity)}"


def memory_parts(data: Data) -> dict[str, int]:
    return {name: size for name, size in data["memory"].items() if name != "rank" and size}


def memory_table(data: Data) -> list[str]:
    rows = [
        (name, size_text(size), f"{size / data['memory_bytes']:.1%}")
        for name, size in memory_parts(data).items()
    ]
    return table((f"rank {data['memory']['rank']}", "peak", "share"), rows, left_columns=1)


def _tokens(job: Job) -> int:
    return job.global_batch * (1 if job.decoding else job.seq_length)
