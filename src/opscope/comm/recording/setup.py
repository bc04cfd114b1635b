"""How `comm record --model` trains its model."""

import math
from dataclasses import dataclass

from opscope.comm.flags import Flags
from opscope.comm.job import Job
from opscope.comm.layout import Layout
from opscope.errors import InputError


@dataclass(frozen=True)
class Setup:
    frame: str
    tp: int
    seq_length: int
    micro_batch: int
    micro_batches: int
    recompute: bool
    dtype: str
    grad_dtype: str

    @property
    def steps(self) -> int:
        """Enough to reach a steady one: DDP finds its buckets in the first two."""
        return 3 if self.frame == "DDP" else 1


def layout_in(flags: Flags) -> Layout:
    layout = Layout(flags["world_size"], tp=flags.get("tensor_model_parallel_size", 1))
    layout.check_rank(flags.get("rank", 0))
    if layout.world_size == 1:
        raise InputError("world_size=1 sends nothing; give 2 or more")
    return layout


def setup_in(flags: Flags) -> Setup:
    layout = layout_in(flags)
    frame, recompute = flags.get("frame", "FSDP"), flags.get("recompute", "none")
    dtype, micro_batch = flags.get("dtype", Job.dtype), flags.get("micro_batch", 1)
    if frame not in ("FSDP", "DDP"):
        raise InputError(
            f"--frame {frame}: a --model is trained under FSDP or DDP; "
            "record a script for any other, or use `opscope comm generate`"
        )
    if recompute == "selective":
        raise InputError("--recompute selective: a --model recomputes whole layers; give full")
    if frame == "DDP" and (layout.tp > 1 or flags.get("grad_dtype", dtype) != dtype):
        raise InputError("--frame DDP takes neither tp nor a --grad-dtype of its own; use FSDP")
    at_once = micro_batch * layout.dp
    global_batch = flags.get("global_batch", math.ceil(Job.global_batch / at_once) * at_once)
    if global_batch % at_once:
        raise InputError(
            f"micro_batch={micro_batch} * dp={layout.dp} does not divide "
            f"global_batch={global_batch}; make it a multiple of {at_once}"
        )
    return Setup(
        frame=frame,
        tp=layout.tp,
        seq_length=flags.get("seq_length", Job.seq_length),
        micro_batch=micro_batch,
        micro_batches=global_batch // at_once,
        recompute=recompute == "full",
        dtype=dtype,
        grad_dtype=flags.get("grad_dtype") or dtype,
    )
