"""The bytes that each module sends in a step, on one of the ranks that hold it."""

import functools
from collections import Counter, defaultdict
from typing import NamedTuple

from opscope.comm.blocks import Block, joined
from opscope.comm.generating.place import Place
from opscope.comm.generating.stage import Stage
from opscope.comm.generating.step import step_of
from opscope.comm.job import Job
from opscope.store.events import COMPUTE, ITEM_BYTES, Event

# The groups of ranks that hold the same weights.
REPLICAS = ("dp", "expert_dp")


class Sender(NamedTuple):
    path: str
    group: str


def sent_by_module(job: Job) -> dict[Sender, float]:
    """Bytes count full buffers. A bucket of several modules is shared out by their parameters."""
    sent: dict[Sender, float] = defaultdict(float)
    for rank in range(0, job.layout.world_size, job.layout.stage_size):
        stage, pools = Stage(Place(job, rank)), Counter[Sender]()
        for (path, event), count in _by_path(step_of(job, rank)).items():
            size, group = count * (event.bytes or 0), event.group or "world"
            if group in REPLICAS and event.name in ("parameters", "gradients"):
                pools[Sender(path if job.frame == "FSDP" else "", group)] += size
            else:
                sent[Sender(path, group)] += size
        for pool, size in pools.items():
            for path, share in _shares_of(stage, pool):
                sent[Sender(path, pool.group)] += share * size
    return sent


def bytes_per_parameter(job: Job, is_trained: bool, is_in_block: bool) -> int:
    """What keeping the replicas alike costs any model in a step, without padding."""
    if job.layout.dp * job.layout.cp == 1 or job.frame == "inference":
        return 0
    value, gradient = ITEM_BYTES[job.dtype], ITEM_BYTES[job.grad_dtype] * is_trained
    stage = job.zero.stage if job.frame == "DeepSpeed" else 0
    if job.frame == "FSDP" or stage == 3:
        # FSDP's root, which has all that is outside the blocks, stays gathered for backward.
        return job.micro_batches * ((2 if is_in_block or stage else 1) * value + gradient)
    reductions = job.micro_batches if stage == 2 else 1
    is_gathered = is_trained and (stage > 0 or job.distributed_optimizer)
    return reductions * gradient + is_gathered * value


def _by_path(step: Block) -> Counter[tuple[str, Event]]:
    """Count what is sent under its whole path, with the repeats left folded."""

    @functools.cache
    def count(block: Block) -> Counter[tuple[str, Event]]:
        counts: Counter[tuple[str, Event]] = Counter()
        for (what, prefix), uses in Counter((n.what, n.prefix) for n in block.nodes).items():
            if isinstance(what, Block):
                for (path, event), times in count(what).items():
                    counts[joined(prefix, path), event] += uses * times
            elif what.op not in (COMPUTE, "recv"):
                counts[joined(prefix, what.path), what] += uses
        return counts

    return count(step)


def _shares_of(stage: Stage, pool: Sender) -> list[tuple[str, float]]:
    job, layout = stage.place.job, stage.place.layout
    has_experts_apart = layout.ep > 1 or layout.etp != layout.tp
    sizes: Counter[str] = Counter()
    for chunk in stage.chunks:
        for parameter in chunk.parameters:
            unit = chunk.units[parameter.spot[0]][0] if job.frame == "FSDP" else ""
            is_apart = has_experts_apart and parameter.module.form == "experts"
            if pool == (unit, "expert_dp" if is_apart else "dp"):
                sizes[parameter.path] += parameter.size
    total = sizes.total()
    return [(path, size / total) for path, size in sizes.items()] or [(pool.path, 1)]
