"""From flags to a job: presets, defaults, and a word for each flag that changes nothing."""

from collections.abc import Callable

from opscope.comm.describing import describe_model
from opscope.comm.flags import Flags, switched_on
from opscope.comm.idle_flags import MEGATRON_FLAGS, SWEEP_FLAGS, ZERO_FLAGS, idle_flags
from opscope.comm.job import Job, Sweep, Zero
from opscope.comm.layout import Layout
from opscope.comm.presets import DEEPSEEK, LLAMA_MODELS, MEGATRON_MODELS, SUITE
from opscope.errors import InputError
from opscope.messages import say
from opscope.store.events import COLLECTIVES

Notify = Callable[[str], None]

_LAYOUT = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel": "pp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "virtual_stages": "virtual_stages",
    "expert_tensor_parallel_size": "expert_tp",
    "world_size": "world_size",
}
_SETTINGS = {
    "seq_length": "seq_length",
    "micro_batch": "micro_batch",
    "epoch_num": "steps",
    "dtype": "dtype",
    "moe_grouped_gemm": "grouped_gemm",
    "routing_skew": "routing_skew",
    "cp_comm_type": "cp_comm_type",
    "ddp_bucket_size": "bucket_size",
}


def build_job(typed: Flags, notify: Notify = say) -> Job:
    # Held back until the job is known to be good, so that an error stands alone.
    notices: list[str] = []
    flags, suggested = _with_presets(typed)
    try:
        job = _job(flags | suggested, notices.append)
    except InputError as error:
        if not suggested:
            raise
        sizes = ", ".join(f"{_LAYOUT[flag]}={size}" for flag, size in suggested.items())
        clash = str(error).partition(";")[0]
        notices = [f"-m {flags['model_size']} is used without its {sizes}, as {clash}"]
        job = _job(flags, notices.append)
    for names, why in idle_flags(job):
        if idle := [f"--{name}" for name in switched_on(typed, names)]:
            notices.append(f"{', '.join(idle)}: no effect, as {why}")
    for notice in notices:
        notify(notice)
    return job


def _job(flags: Flags, notify: Notify) -> Job:
    frame = "Megatron" if flags["frame"] == "DeepSeek" else flags["frame"]
    layout = Layout(**_picked(flags, _LAYOUT))
    model = describe_model(flags, notify)
    settings = _picked(flags, _SETTINGS | (MEGATRON_FLAGS if frame == "Megatron" else {}))
    is_training = frame != "inference"
    recompute = "selective" if flags.get("recompute_activations") else "none"
    if "seq_length" not in flags and 0 < model.positions < Job.seq_length:
        settings["seq_length"] = model.positions
    usual_grad_dtype = "float32" if frame == "Megatron" else str(flags.get("dtype", Job.dtype))
    return Job(
        model,
        layout,
        frame,
        global_batch=flags.get("global_batch") or _usual_batch(flags, layout),
        grad_dtype=flags.get("grad_dtype") or usual_grad_dtype,
        recompute=flags.get("recompute", recompute) if is_training else "none",
        # Elsewhere attention is PyTorch's fused kernel, and only that splits along the sequence.
        flash_attention=flags.get("use_flash_attn", frame != "Megatron") or layout.cp > 1,
        sequence_parallel=is_training and flags.get("enable_sequence_parallel", False),
        decoding=not is_training and flags.get("phase") == "decode",
        zero=Zero(flags.get("zero_stage", 3), **{n: flags[n] for n in ZERO_FLAGS if n in flags}),
        sweep=Sweep(_swept(flags), **_picked({"end_size": _end_size(flags)} | flags, SWEEP_FLAGS)),
        **settings,
    )


def _picked(flags: Flags, fields: dict[str, str]) -> Flags:
    return {field: flags[name] for name, field in fields.items() if name in flags}


def _with_presets(typed: Flags) -> tuple[Flags, Flags]:
    """Return all the flags, and apart from them the layout that a preset only suggests."""
    sources = [f"--{name}" for name in ("model_size", "suite_row", "hf_config") if name in typed]
    if len(sources) > 1:
        raise InputError(f"{' and '.join(sources)} each name a model; give one of them")
    flags: Flags = {"frame": "DeepSpeed" if "zero_stage" in typed else "Megatron"}
    if "suite_row" in typed:
        if typed["suite_row"] > len(SUITE):
            raise InputError(f"--suite_row: {typed['suite_row']} is no row; use 1 to {len(SUITE)}")
        flags |= SUITE[typed["suite_row"] - 1]
    if typed.get("frame") == "DeepSeek" and not sources:
        flags |= DEEPSEEK
    if "nproc_per_node" in typed:
        flags["world_size"] = typed.get("nnodes", 1) * typed["nproc_per_node"]
    flags |= typed
    return _with_model(flags) if "model_size" in typed else (flags, {})


def _with_model(flags: Flags) -> tuple[Flags, Flags]:
    is_megatron = flags["frame"] in ("Megatron", "DeepSeek")
    models = LLAMA_MODELS | MEGATRON_MODELS if is_megatron else MEGATRON_MODELS | LLAMA_MODELS
    name = str(flags["model_size"]).lower().removesuffix("b")
    if name not in models:
        raise InputError(
            f'-m: "{flags["model_size"]}" is no preset; use one of {", ".join(models)}'
        )
    preset = models[name]
    layout = {flag: preset[flag] for flag in _LAYOUT if preset.get(flag, 1) > 1}
    suggested = {flag: size for flag, size in layout.items() if is_megatron and flag not in flags}
    return {flag: value for flag, value in preset.items() if flag not in layout} | flags, suggested


def _usual_batch(flags: Flags, layout: Layout) -> int:
    """AICB's default of 4 or, where that cannot be shared out, the next that can."""
    least: int = layout.dp * flags.get("micro_batch", 1)
    if flags["frame"] == "inference":
        return least
    least *= layout.pp if layout.virtual_stages > 1 else 1
    return -(-Job.global_batch // least) * least


def _end_size(flags: Flags) -> int:
    size: int = max(flags.get("begin_size", 0), Sweep.end_bytes)
    return size


def _swept(flags: Flags) -> tuple[str, ...]:
    named = (op.strip().lower() for op in flags.get("test_comm", "all_reduce").split(","))
    ops = tuple(op.removesuffix("_tensor").removesuffix("_into") for op in named)
    for op in ops:
        if op not in COLLECTIVES:
            raise InputError(f'--test_comm: "{op}" is no collective; use {", ".join(COLLECTIVES)}')
    return ops
