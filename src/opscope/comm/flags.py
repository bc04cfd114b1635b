"""Every flag that describes a job: AICB's, and those for what it lacks."""

from collections.abc import Callable, Iterable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from opscope.errors import InputError, closest

Flags = dict[str, Any]
_MAX_COUNT, _MAX_AMOUNT = 1 << 62, 1e12


def _whole(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        try:
            number = Decimal(text)
            if least <= number <= _MAX_COUNT and number == int(number):
                return int(number)
        except InvalidOperation:
            pass
        raise ValueError(f"give a whole number from {least} up, such as 8 or 1e9")

    return read


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) <= _MAX_AMOUNT:
            return float(text)
    except ValueError:
        pass
    raise ValueError("give a number from 0 to 1e12, such as 0.5")


def _switch(text: str) -> bool:
    # Scripts write `--aiob_enable=$enable`, which is empty when off.
    if text.lower() in ("true", "1", "yes", "on", "enable"):
        return True
    if text.lower() in ("false", "0", "no", "off", "disable", ""):
        return False
    raise ValueError("give true or false, or no value")


def _choice(*choices: str, **aliases: str) -> Callable[[str], str]:
    known = {choice.lower(): choice for choice in choices} | aliases

    def read(text: str) -> str:
        if text.lower() not in known:
            raise ValueError(f"use one of {', '.join(choices)}")
        return known[text.lower()]

    return read


def _text(text: str) -> str:
    if not text:
        raise ValueError("give it a value")
    return text


class Flag(NamedTuple):
    names: str  # the full name first, then its aliases
    read: Callable[[str], Any]
    help: str

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def is_switch(self) -> bool:
        return self.read is _switch

    @property
    def usage(self) -> str:
        names = ", ".join(("-" if n == "m" else "--") + n for n in self.names.split()[:2])
        value = "N" if self.read in (_COUNT, _SIZE, _amount) else "TEXT"
        return names if self.is_switch else f"{names} {value}"


_COUNT, _SIZE = _whole(1), _whole(0)
_DTYPE = _choice("bfloat16", "float16", "float32", bf16="bfloat16", fp16="float16", fp32="float32")
_FRAME = _choice(
    *("Megatron", "DeepSpeed", "FSDP", "DDP", "DeepSeek", "inference", "collective_test"),
    fsdp2="FSDP",
)

SECTIONS = {
    "Model": [
        Flag("model_size m", _text, "A preset, such as 7, 175 or moe. Flags override it."),
        Flag("suite_row", _COUNT, "A row of AICB's suite, 1 to 10. Flags override it."),
        Flag("hf_config", _text, "A Hugging Face config.json, its folder, or a model's id."),
        Flag("model_name", _text, "What to call it."),
        Flag("num_layers", _COUNT, "[default: 24]"),
        Flag("hidden_size", _COUNT, "[default: 1024]"),
        Flag("ffn_hidden_size", _COUNT, "[default: 4 * hidden; 8/3 with --swiglu]"),
        Flag("num_attention_heads", _COUNT, "[default: the number of layers]"),
        Flag("num_query_groups num_key_value_heads", _COUNT, "Key and value heads."),
        Flag("kv_channels head_dim", _COUNT, "[default: hidden / heads]"),
        Flag("vocab_size", _COUNT, "[default: 32000]"),
        Flag("make_vocab_size_divisible_by", _COUNT, "Megatron pads to N * tp. [default: 128]"),
        Flag("max_position_embeddings", _COUNT, "Rows of a learned position table."),
        Flag("swiglu", _switch, "Llama's layers (gated, no biases, rotary), not GPT's."),
        Flag("untie_embeddings_and_output_weights", _switch, "[default: as --swiglu]"),
        Flag("add_bias_linear", _switch, "[default: unless --swiglu]"),
    ],
    "Latent attention": [
        Flag("kv_lora_rank", _COUNT, "Turns it on, as --frame DeepSeek does. [default: 512]"),
        Flag("q_lora_rank", _SIZE, "[default: 0, for none]"),
        Flag("qk_rope_dim", _COUNT, "[default: 64]"),
        Flag("qk_nope_dim", _COUNT, "[default: 128]"),
        Flag("v_head_dim", _COUNT, "[default: 128]"),
    ],
    "Experts": [
        Flag("moe_enable", _switch, "Implied by --num_experts above 1."),
        Flag("num_experts", _COUNT, "[default: 1]"),
        Flag("moe_router_topk topk", _COUNT, "Experts per token. [default: 1]"),
        Flag("moe_ffn_hidden_size", _COUNT, "[default: --ffn_hidden_size]"),
        Flag("n_shared_expert", _SIZE, "Experts that every token passes."),
        Flag("n_dense_layers", _SIZE, "First layers that have no experts."),
        Flag("moe_grouped_gemm grouped_gemm", _switch, "One GEMM for all local experts."),
        Flag("routing_skew", _amount, "Expert i's load goes as (i + 1) ** -N. [default: 0]"),
    ],
    "Layout": [
        Flag("frame", _FRAME, "Megatron (default), DeepSpeed, FSDP, DDP, inference or "
             "collective_test."),
        Flag("world_size", _COUNT, "[default: 1]"),
        Flag("rank", _SIZE, "Whose events. [default: 0]"),
        Flag("tensor_model_parallel_size tp", _COUNT, "[default: 1]"),
        Flag("pipeline_model_parallel pp pipeline_model_parallel_size", _COUNT, "[default: 1]"),
        Flag("virtual_stages", _COUNT, "Chunks per stage, interleaved. [default: 1]"),
        Flag("context_parallel_size cp", _COUNT, "[default: 1]"),
        Flag("cp_comm_type", _choice("p2p", "all_gather", "a2a", allgather="all_gather"),
             "p2p (a ring, the default), all_gather or a2a."),
        Flag("expert_model_parallel_size ep", _COUNT, "[default: 1]"),
        Flag("expert_tensor_parallel_size", _COUNT, "[default: as --tp]"),
        Flag("enable_sequence_parallel sp sequence_parallel", _switch, ""),
    ],
    "Step": [
        Flag("seq_length", _COUNT, "[default: 2048]"),
        Flag("micro_batch micro_batch_size", _COUNT, "[default: 1]"),
        Flag("global_batch global_batch_size", _COUNT, "[default: 4, or the next that fits]"),
        Flag("epoch_num", _COUNT, "Steps to run. [default: 1]"),
        Flag("dtype", _DTYPE, "Of parameters and activations. [default: bfloat16]"),
        Flag("grad_dtype", _DTYPE, "[default: float32 under Megatron, else --dtype]"),
        Flag("recompute", _choice("none", "selective", "full"), "none, selective or full."),
        Flag("recompute_activations", _switch, "The same as --recompute selective."),
        Flag("use_flash_attn", _switch, "Attention keeps no scores."),
        Flag("use_distributed_optimizer", _switch, "Megatron: shard the optimiser."),
    ],
    "Overlap": [
        Flag("overlap_p2p_comm", _switch, "Megatron: interleaved stages compute as they send."),
        Flag("overlap_grad_reduce", _switch, "Megatron: reduce buckets during backward."),
        Flag("overlap_param_gather", _switch, "Megatron: gather buckets during forward."),
        Flag("ddp_bucket_size", _COUNT, "Megatron and DDP: elements in a bucket."),
    ],
    "DeepSpeed (sizes count elements)": [
        Flag("zero_stage stage", _SIZE, "1, 2 or 3. [default: 3]"),
        Flag("reduce_bucket_size", _COUNT, "[default: 5e8]"),
        Flag("allgather_bucket_size", _COUNT, "[default: 5e8]"),
        Flag("prefetch_bucket_size", _SIZE, "[default: 1e9]"),
        Flag("max_live_parameters", _SIZE, "[default: 1e9]"),
        Flag("max_reuse_distance", _SIZE, "[default: 1e9]"),
        Flag("param_persistence_threshold", _SIZE, "[default: 1e5]"),
        Flag("model_persistence_threshold", _SIZE, "[default: no limit]"),
        Flag("contiguous_gradients", _switch, "Always on, as is DeepSpeed's default."),
    ],
    "Inference and the size sweep": [
        Flag("phase", _choice("prefill", "decode"), "prefill or decode. [default: prefill]"),
        Flag("test_comm", _text, "Collectives, with commas between. [default: all_reduce]"),
        Flag("begin_size", _COUNT, "Bytes, doubled up to --end_size. [default: 1048576]"),
        Flag("end_size", _COUNT, "[default: 1048576]"),
        Flag("iter_num", _COUNT, "Calls of each size. [default: 500]"),
    ],
    "Compute times": [
        Flag("cluster", _text, "a100-80g, h100, or a cluster file."),
        Flag("gpu_type", _text, "A label for the device."),
        Flag("aiob_enable", _switch, "Measure the model's kernels on this device."),
        Flag("comp_filepath", _text, "A compute description file."),
        Flag("compute_time", _amount, "A fixed time for each compute event, in microseconds."),
        Flag("computation_enable", _switch, "Replay compute as well."),
    ],
    "AICB's launcher": [
        Flag("nnodes", _COUNT, "With the next, gives the default of --world_size."),
        Flag("nproc_per_node", _COUNT, ""),
        Flag("node_rank", _SIZE, ""),
        Flag("master_addr", _text, ""),
        Flag("master_port", _COUNT, ""),
        Flag("workload_only", _switch, "Generate without running."),
        Flag("enable_visual", _switch, "Also write the run's page, report.html."),
    ],
    "AICB's, but without effect": [
        *(Flag(name, _switch, "") for name in (
            "amp_enabled", "bias_gelu_fusion", "gated_linear_unit", "multi_all_reduce_enable",
            "onnx_safe", "openai_gelu", "overlap_version", "squared_relu",
        )),
        Flag("activation_func", _text, ""),
        Flag("pp_rank", _text, ""),
    ],
}  # fmt: skip

# Each gives compute times that take the place of a cluster's.
TIME_SOURCES = ("comp_filepath", "aiob_enable", "compute_time")

_BY_NAME = {name: f for flags in SECTIONS.values() for f in flags for name in f.names.split()}


def _meanings(typed: str) -> list[Flag]:
    name = typed.lstrip("-").replace("-", "_")
    if name in _BY_NAME:
        return [_BY_NAME[name]]
    return list(dict.fromkeys(f for known, f in _BY_NAME.items() if known.startswith(name)))


def flag_named(typed: str) -> Flag | None:
    meanings = _meanings(typed)
    return meanings[0] if len(meanings) == 1 else None


def read_flags(typed: Iterable[tuple[str, str | None]]) -> Flags:
    """Check flags and their values as typed. Of two that are the same, the later counts."""
    flags: Flags = {}
    for name, value in typed:
        flag = flag_named(name)
        if flag is None:
            raise InputError(_explain_unknown(name))
        if value is None and not flag.is_switch:
            raise InputError(f"{name} has no value; give it one")
        try:
            flags[flag.name] = True if value is None else flag.read(value.strip())
        except ValueError as error:
            raise InputError(f'{name}: "{value}" cannot be used; {error}') from None
    return flags


def switched_on(flags: Flags, names: Iterable[str]) -> list[str]:
    """Return those of the names that were typed, and not as `=false`."""
    return [name for name in names if flags.get(name, False) is not False]


def _explain_unknown(name: str) -> str:
    if meanings := _meanings(name):
        return f"{name} could be {' or '.join(f'--{f.name}' for f in meanings[:4])}; write it out"
    nearest = closest(name.lstrip("-").replace("-", "_"), _BY_NAME)
    return f"{name} is not a flag; the closest is --{nearest}, and --help lists all"
