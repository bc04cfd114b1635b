"""`opscope comm measure`: this device's kernel times, and a cluster fitted to them and a replay."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from opscope.api.runs import open_workload
from opscope.api.workloads.compute_times import CLUSTER_FILE, COMPUTE_FILE
from opscope.api.written_files import written_whole
from opscope.comm.job import Job
from opscope.comm.measuring.layer import Measurement, device_named, measure
from opscope.comm.predicting.cluster import Cluster, Device
from opscope.comm.predicting.cluster_file import cluster_text
from opscope.comm.predicting.fitting import Links, fit_device, fit_links
from opscope.comm.predicting.sections import uses_in_a_pass
from opscope.errors import InputError
from opscope.formats.aiob import ComputeTimes, compute_text
from opscope.messages import say
from opscope.report.progress import progress_bar
from opscope.store.launch import current_launch
from opscope.store.naming import unused_folder


@dataclass(frozen=True)
class Described:
    times: ComputeTimes
    cluster: Cluster | None
    compute_file: Path | None
    cluster_file: Path | None


def describe_device(
    job: Job, replays: Sequence[Path], device_name: str | None, out: Path | None, force: bool
) -> Described:
    if job.frame == "collective_test":
        raise InputError("--frame collective_test has no kernels to measure; describe a model")
    compute_file, cluster_file = _files(out or unused_folder("measure", job.model.name), replays)
    for file in filter(None, (compute_file, cluster_file)):
        if os.path.lexists(file) and not force:
            raise InputError(f"{file}: already exists; choose another name, or add --force")
    links = fit_links([open_workload(replay) for replay in replays], say) if replays else None
    device = device_named(device_name)

    neighbours, overlap_cost = 0, Device.overlap_cost
    if links and device.type == "cpu":
        neighbours, overlap_cost = _share_cpu(links)
    with progress_bar() as progress:
        measurement = measure(job, device, progress, neighbours)
    times = measurement.times()
    cluster = _fitted(measurement, links, overlap_cost) if links else None
    if compute_file:
        _write(compute_file, compute_text(times))
    if cluster_file and cluster:
        _write(cluster_file, cluster_text(cluster))
    return Described(times, cluster, compute_file, cluster_file)


def measure_for_workload(job: Job) -> ComputeTimes:
    """Answer `--aiob_enable`. The times are kept, so that the next command need not measure."""
    with progress_bar() as progress:
        times = measure(job, device_named(None), progress).times()
    if not current_launch().rank:
        file = unused_folder("measure", job.model.name) / COMPUTE_FILE
        _write(file, compute_text(times))
        scaled = "; the largest kernels were timed in part" if "scaled" in times.notes else ""
        say(f"compute times are in {file}, for --comp_filepath{scaled}")
    return times


def _files(out: Path, replays: Sequence[Path]) -> tuple[Path | None, Path | None]:
    """Return where the compute description and the cluster description go."""
    if out.suffix.lower() in (".yaml", ".yml"):
        if not replays:
            raise InputError(f"-o {out}: a cluster needs its links' speeds; add --replay FOLDER")
        return None, out
    if out.suffix.lower() == ".txt":
        return out, out.with_suffix(".yaml") if replays else None
    return out / COMPUTE_FILE, out / CLUSTER_FILE if replays else None


def _share_cpu(links: Links) -> tuple[int, float]:
    """Take a rank's threads, as torchrun gives them. Return its neighbours and overlap's cost."""
    if "OMP_NUM_THREADS" not in os.environ and links.devices_per_node > 1:
        torch.set_num_threads(1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # gloo's threads need a core for each rank. Where none is spare, nothing really overlaps.
    spare = (cores or 1) / links.devices_per_node - torch.get_num_threads()
    return links.devices_per_node - 1, min(1.0, max(1 - spare, Device.overlap_cost))


def _fitted(measurement: Measurement, links: Links, overlap_cost: float) -> Cluster:
    uses = dict.fromkeys(measurement.kernels, 1.0) | uses_in_a_pass(
        measurement.job, measurement.counts
    )
    seconds = {event: measurement.mean_s(event) for event in uses}
    device = fit_device(seconds, uses, measurement.memory_bytes / 1e9, overlap_cost)
    return Cluster(measurement.device, device, *links)


def _write(file: Path, text: str) -> None:
    with written_whole(file) as stream:
        stream.write(text.encode())
