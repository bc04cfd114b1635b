"""The flags of `opscope comm` that `inspect` takes. This file does not need torch."""

import math
from collections.abc import Iterable, Mapping

from opscope.comm.building import build_job
from opscope.comm.flags import SECTIONS, Flag, Flags, read_flags
from opscope.errors import InputError

# The rest describe a model, which is the one being inspected, or change no layer's bytes.
_OF_A_STEP = ("seq_length", "micro_batch", "global_batch", "grad_dtype", "recompute")
_OF_AN_OPTIMISER = ("use_distributed_optimizer", "zero_stage")
LAYOUT_FLAGS: list[Flag] = [
    flag
    for title, flags in SECTIONS.items()
    for flag in flags
    if flag.name in _OF_A_STEP + _OF_AN_OPTIMISER or (title == "Layout" and flag.name != "rank")
]


def layout_of(given: Mapping[str, object] | None) -> Flags:
    """Check the `layout=` of the Python function."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f'layout: {given!r} is not a mapping; give one, as {{"world_size": 8}}')
    return read_layout((f"--{str(name).lstrip('-')}", str(v)) for name, v in (given or {}).items())


def read_layout(typed: Iterable[tuple[str, str | None]]) -> Flags:
    """Refuse now whatever no model could run under."""
    flags = read_flags(typed)
    for name in flags.keys() - {flag.name for flag in LAYOUT_FLAGS}:
        raise InputError(
            f"--{name} is no part of the layout that inspect takes; leave it out, or give it to "
            "`opscope comm generate`"
        )
    if flags.get("frame") in ("collective_test", "DeepSeek"):
        raise InputError(
            f"--frame {flags['frame']} has a model of its own; use Megatron, DeepSpeed, FSDP, DDP "
            "or inference"
        )
    if flags:
        build_job(_obliging_model(flags) | flags, lambda _: None)
        if flags.get("world_size", 1) == 1:
            raise InputError("one rank sends nothing; give --world_size more than 1")
    return flags


def _obliging_model(flags: Flags) -> Flags:
    """Describe one whose sizes suit any layout."""
    width = math.prod(size for name, size in flags.items() if name.endswith("parallel_size"))
    stages = flags.get("pipeline_model_parallel", 1) * flags.get("virtual_stages", 1)
    sizes = {"num_layers": stages, "hidden_size": width, "num_attention_heads": width}
    return sizes | {"num_experts": flags.get("expert_model_parallel_size", 1)}
