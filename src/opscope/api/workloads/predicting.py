"""`opscope comm predict`: from flags or a stored workload to an answer and its run."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opscope.api.runs import open_workload
from opscope.api.workloads.compute_times import Times, cluster_named, given_times
from opscope.comm.building import build_job
from opscope.comm.flags import Flags
from opscope.comm.job import Job
from opscope.comm.predicting.cluster import H100, Cluster
from opscope.comm.predicting.layouts import Choice, candidates
from opscope.comm.predicting.planning import Ranked
from opscope.comm.predicting.prediction import (
    Prediction,
    is_unplaced,
    predict_job,
    predict_steps,
    schedule_of,
    stored_step,
)
from opscope.comm.predicting.pricing import is_untimed, stored_s
from opscope.comm.predicting.repeats import WHOLE_PASSES, passes_of, predict_briefly, shortened
from opscope.comm.predicting.timeline import Timeline
from opscope.comm.saved import check_storable, job_of, stored_timer
from opscope.comm.steady import steady_events
from opscope.errors import InputError
from opscope.messages import counted, say
from opscope.store.events import ITEM_BYTES
from opscope.store.folder import create_run
from opscope.store.manifest import MANIFEST, read_manifest, write_json
from opscope.store.run import RunFolder
from opscope.store.workloads import read_events, write_events

_FROM_CLUSTER = "from its description"
_LARGE_BUBBLE = 0.15
# Beyond so many, even a part of a step would take gigabytes.
_MAX_PASSES = 1_000_000


class Predicted(NamedTuple):
    prediction: Prediction
    cluster: Cluster
    job: Job | None
    compute_source: str


def chosen_cluster(flags: Flags) -> Cluster:
    if "cluster" in flags:
        return cluster_named(flags["cluster"])
    say(f"no --cluster was given, so {H100.name} is taken")
    return H100


def predict_flags(flags: Flags) -> Predicted:
    job, cluster = build_job(flags, notify=say), chosen_cluster(flags)
    return _predict_job(job, cluster, given_times(job, flags))


def predict_stored(workload: Path, flags: Flags) -> Predicted:
    if workload.suffix == ".json" and workload.name != MANIFEST:
        raise InputError(f"{workload}: not a workload; give a model's config as --hf-config FILE")
    run = open_workload(workload)
    job, cluster = job_of(run), chosen_cluster(flags)
    times = given_times(job, flags)
    if job is not None:
        return _predict_job(job, cluster, times or _stored_times(run))

    events = {rank: steady_events(read_events(run, rank)) for rank in run.ranks()}
    if not any(events.values()):
        raise InputError(f"{workload}: holds no step to predict; record one that trains")
    everything = [event for own in events.values() for event in own]
    if untimed := sum(not times and is_untimed(event) for event in everything):
        say(f"{counted(untimed, 'compute event')} without a time take none; see --compute_time")
    if unplaced := sum(map(is_unplaced, everything)):
        size = cluster.devices_per_node
        say(f"{counted(unplaced, 'collective')} of unknown ranks are taken to span a node's {size}")

    as_stored = functools.partial(stored_s, cluster.device)
    timer, source = times or Times(as_stored, "as stored, or else from shapes")
    steps = {rank: stored_step(own, cluster) for rank, own in events.items()}
    return Predicted(predict_steps(steps, cluster, timer), cluster, None, source)


def interleaved(predicted: Predicted) -> Ranked | None:
    """Where a plain pipeline idles much, return the job with the smallest chunks that it can have.

    Papers often leave their interleaving unsaid, and so do the flags that are copied from them.
    """
    found, cluster, job, _ = predicted
    if job is None or found.bubble_s < _LARGE_BUBBLE * found.step_s:
        return None
    kept = Choice.of(job)._asdict() | {"expert_tensor_parallel_size": job.layout.expert_tp}
    del kept["virtual_stages"]
    finest = candidates(job, job.layout.world_size, kept, cluster.devices_per_node)[-1]
    if passes_of(shortened(finest)[-1]) > WHOLE_PASSES:
        return None
    other = predict_briefly(finest, cluster)
    return Ranked(finest, other) if other.step_s < found.step_s else None


def save(
    kind: str,
    about: dict[str, Any],
    timelines: Mapping[int, Timeline],
    out: Path | None,
    force: bool,
) -> Path:
    """Write a run with the answer in its manifest, and each stage's schedule in its `events`."""
    schedules = {rank: list(schedule_of(timeline)) for rank, timeline in timelines.items()}
    for events in schedules.values():
        check_storable(events)
    folder = create_run(out, kind, about["cluster"], force)
    manifest = read_manifest(folder)
    manifest["numbers"]["events"] = "predicted"
    write_json(folder / MANIFEST, manifest | {kind: about})
    for rank, events in schedules.items():
        write_events(folder, rank, events)
    return folder


def _predict_job(job: Job, cluster: Cluster, times: Times | None) -> Predicted:
    timer, source = times or (None, _FROM_CLUSTER)
    if times is None:
        check_dtype(job, cluster)
    if passes_of(job) <= WHOLE_PASSES:
        return Predicted(predict_job(job, cluster, timer), cluster, job, source)
    if passes_of(played := shortened(job)[-1]) > _MAX_PASSES:
        raise InputError(
            f"pp={job.layout.pp} with {played.micro_batches:,} micro-batches is too much to "
            "simulate; lower --global_batch or --pipeline_model_parallel"
        )
    if played is not job:
        say(f"rounds repeat, so the stored schedule has only {played.micro_batches} micro-batches")
    return Predicted(predict_briefly(job, cluster, timer), cluster, job, source)


def check_dtype(job: Job, cluster: Cluster) -> None:
    known = cluster.device.dtype
    if (ratio := ITEM_BYTES[known] / ITEM_BYTES[job.dtype]) != 1 and job.frame != "collective_test":
        say(f"{cluster.name} is for {known}; {job.dtype} is taken to be {ratio:g} times as fast")


def _stored_times(run: RunFolder) -> Times | None:
    """Times that only came from a cluster description give way to the cluster now asked about."""
    timer = stored_timer(run)
    if timer is None or run.manifest["workload"].get("compute_from") == "cluster":
        return None
    return Times(lambda event: (timer(event) or 0) / 1e9, "as stored")
