"""Which flags belong to which frame or setting, and so cannot change any other job."""

import dataclasses
from collections.abc import Iterator

from opscope.comm.flags import SECTIONS
from opscope.comm.job import Job, Zero

MEGATRON_FLAGS = {
    "use_distributed_optimizer": "distributed_optimizer",
    "overlap_grad_reduce": "overlap_grad_reduce",
    "overlap_param_gather": "overlap_param_gather",
    "overlap_p2p_comm": "overlap_p2p_comm",
    "make_vocab_size_divisible_by": "vocab_multiple",
}
ZERO_FLAGS = [field.name for field in dataclasses.fields(Zero)][1:]
SWEEP_FLAGS = {"begin_size": "begin_bytes", "end_size": "end_bytes", "iter_num": "iterations"}


def _names(*titles: str) -> list[str]:
    return [flag.name for title in titles for flag in SECTIONS[title]]


def idle_flags(job: Job) -> Iterator[tuple[list[str], str]]:
    """The flags that cannot change this job, with the reason."""
    frame, layout, model = job.frame, job.layout, job.model
    other_frame = f"the frame is {frame}"
    zero = ["zero_stage", "contiguous_gradients", *ZERO_FLAGS]
    yield _names("AICB's, but without effect"), "nothing that is generated depends on that"
    if frame == "collective_test":
        used = ("frame", "world_size", "rank", "dtype", "epoch_num", "model_name")
        names = _names("Model", "Latent attention", "Experts", "Layout", "Step", "Overlap")
        yield [name for name in (*names, *zero, "phase") if name not in used], other_frame
        return
    yield ["test_comm", *SWEEP_FLAGS], other_frame
    training = ["recompute", "recompute_activations", "grad_dtype", "enable_sequence_parallel"]
    yield training if frame == "inference" else ["phase"], other_frame
    if frame != "inference" and job.recompute != "selective":
        yield ["recompute_activations"], f"--recompute is {job.recompute}"

    if frame != "DeepSpeed":
        yield zero, other_frame
    else:
        yield ["allgather_bucket_size"], "DeepSpeed no longer gathers in buckets"
        yield ["contiguous_gradients"], "it is DeepSpeed's default"
        if job.zero.stage < 3:
            yield ZERO_FLAGS[2:], f"the ZeRO stage is {job.zero.stage}"
    if frame != "Megatron":
        yield list(MEGATRON_FLAGS), other_frame
    elif layout.virtual_stages == 1:
        yield ["overlap_p2p_comm"], "it needs --virtual-stages"
    if frame != "DDP" and not job.overlap_grad_reduce:
        yield ["ddp_bucket_size"], "only DDP and Megatron's --overlap_grad_reduce fill buckets"
    if layout.tp == 1 and frame != "inference":
        yield ["enable_sequence_parallel"], "tp=1"
    if layout.cp == 1:
        yield ["cp_comm_type"], "cp=1"
    if not model.positions:
        yield ["max_position_embeddings"], "the model has no table of positions"
    yield (
        ["kv_channels", "num_query_groups"] if model.latent else _names("Latent attention"),
        (f"the model has {'' if model.latent else 'no '}latent attention"),
    )
    if not model.experts:
        yield [*_names("Experts"), "expert_tensor_parallel_size"], "the model has no experts"
