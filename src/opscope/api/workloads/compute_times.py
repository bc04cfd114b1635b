"""Where compute times come from: a file, this device, a fixed time, or a cluster description."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opscope.comm.flags import Flags
from opscope.comm.job import Job
from opscope.comm.predicting.cluster import BUILT_IN, Cluster
from opscope.comm.predicting.pricing import Timer, prices_of
from opscope.comm.predicting.roofline import kernel_s
from opscope.comm.predicting.sections import file_timer
from opscope.errors import InputError
from opscope.formats.aiob import read_compute_times
from opscope.inputs.words import either, fold
from opscope.messages import say
from opscope.store.events import Event

CLUSTER_FILE, COMPUTE_FILE = "cluster.yaml", "compute.txt"
_CLUSTERS = {fold(name): cluster for name, cluster in BUILT_IN.items()}
_CLUSTERS |= {"a100": BUILT_IN["a100-80g"], "h10080g": BUILT_IN["h100"]}


class Times(NamedTuple):
    seconds_of: Timer
    source: str


def cluster_named(name: str) -> Cluster:
    """Return a built-in cluster, or that of a file, or of a folder that `measure` wrote."""
    if fold(name) in _CLUSTERS:
        return _CLUSTERS[fold(name)]
    path = Path(name)
    if not path.exists():
        raise InputError(f'--cluster: "{name}" is no file; give one, or use {either([*BUILT_IN])}')
    if path.is_dir() and not (path := path / CLUSTER_FILE).exists():
        raise InputError(
            f"{name}: holds no {CLUSTER_FILE}; "
            "to fit one to a replay, run opscope comm measure --replay FOLDER"
        )
    from opscope.comm.predicting.cluster_file import read_cluster  # slow to import

    return read_cluster(path)


def compute_file(name: str) -> Path:
    return Path(name, COMPUTE_FILE) if Path(name).is_dir() else Path(name)


def given_times(job: Job | None, flags: Flags) -> Times | None:
    """Return the times that flags other than --cluster ask for."""
    file = flags.get("comp_filepath")
    if not file and not flags.get("aiob_enable"):
        if (fixed_us := flags.get("compute_time")) is None:
            return None
        return Times(lambda event: fixed_us / 1e6, f"fixed at {fixed_us:g} us an event")

    flag = "--comp_filepath" if file else "--aiob_enable"
    if "compute_time" in flags:
        raise InputError(f"--compute_time and {flag} both give compute times; keep one")
    if job is None or job.frame == "collective_test":
        raise InputError(f"{flag}: this workload describes no model's kernels; leave the flag out")
    if file:
        times, source = read_compute_times(compute_file(file)), f"from {file}"
    else:
        from opscope.api.workloads.measuring import measure_for_workload

        times, source = measure_for_workload(job), "measured on this device"
    return Times(file_timer(job, times, lambda text: say(f"{file or flag}: {text}")), source)


def compute_timer(job: Job | None, flags: Flags) -> Callable[[Event], int] | None:
    """Return what gives a compute event its nanoseconds, or None if no flag asks for times."""
    if times := given_times(job, flags):
        seconds_of = times.seconds_of
    elif "cluster" in flags:
        device = cluster_named(flags["cluster"]).device
        seconds_of = (
            prices_of(job, device).compute_s if job else functools.partial(kernel_s, device)
        )
    else:
        return None
    return lambda event: round(seconds_of(event) * 1e9)
