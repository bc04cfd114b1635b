"""Predicting a step of many micro-batches from two of few.

Once a pipeline is full, every further round of micro-batches repeats the one before.
"""

import dataclasses

from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.prediction import Prediction, predict_job
from opscope.comm.predicting.pricing import Timer

WHOLE_PASSES = 50_000  # up to so many, a step is played whole
_PASSES_PER_STAGE = 60  # what making a stage's events costs, in the same unit


def passes_of(job: Job) -> int:
    """Return the work of simulating the job, in passes of a chunk over a micro-batch."""
    layout = job.layout
    return layout.pp * (job.micro_batches * layout.virtual_stages + _PASSES_PER_STAGE)


def shortened(job: Job) -> list[Job]:
    """Return two jobs that are one round apart, or the job itself where that is less work."""
    pp, batches = job.layout.pp, job.micro_batches
    lengths = [rounds * pp + batches % pp for rounds in (3, 4)]
    if sum(lengths) >= batches or job.frame == "inference":  # whose cache grows with the batch
        return [job]
    sequences = job.micro_batch * job.layout.dp
    return [dataclasses.replace(job, global_batch=length * sequences) for length in lengths]


def predict_briefly(job: Job, cluster: Cluster, timer: Timer | None = None) -> Prediction:
    """Its timelines are those of the last job that `shortened` returns."""
    runs = shortened(job)
    short, *others = (predict_job(run, cluster, timer) for run in runs)
    if not others:
        return short
    (long,) = others
    rounds = (job.micro_batches - runs[0].micro_batches) // job.layout.pp

    def extended(first: float, second: float) -> float:
        return first + rounds * (second - first)

    return dataclasses.replace(
        long,
        step_s=extended(short.step_s, long.step_s),
        compute_s=extended(short.compute_s, long.compute_s),
        exposed_s={g: extended(short.exposed_s.get(g, 0), s) for g, s in long.exposed_s.items()},
        bubble_s=max(0.0, extended(short.bubble_s, long.bubble_s)),
        model_flops=extended(short.model_flops or 0, long.model_flops or 0),
    )
