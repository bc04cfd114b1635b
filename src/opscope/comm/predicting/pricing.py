"""What a job's events cost on a described device, with the habits of the job's framework."""

from collections.abc import Callable
from typing import NamedTuple

from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Device
from opscope.comm.predicting.roofline import kernel_s, slowest_device_factor, traffic_s
from opscope.store.events import COMPUTE, Event

Timer = Callable[[Event], float]


class Prices(NamedTuple):
    compute_s: Timer
    # Of a collective: the device's own time to copy between its buffer and separate tensors.
    staging_s: Timer = lambda event: 0.0


def prices_of(job: Job, device: Device) -> Prices:
    # Ranks wait for one another all through a step, so the slowest device sets the pace.
    pace = slowest_device_factor(device, job.layout.world_size)
    is_eager = job.is_eager

    def compute_s(event: Event) -> float:
        if is_eager and event.kind == "elementwise":
            event = event._replace(
                moved_bytes=int((event.moved_bytes or 0) * device.unfused_traffic)
            )
        # PyTorch's checkpoint stops once all that backward needs exists: before the last GEMM.
        if job.frame in ("FSDP", "DDP") and (event.phase, event.name) == ("recompute", "mlp_down"):
            return device.launch_us / 1e6
        return pace * kernel_s(device, event)

    def staging_s(event: Event) -> float:
        # Megatron sends its tensors from where they lie.
        if not is_eager or event.group != "dp" or event.name not in ("parameters", "gradients"):
            return 0.0
        copies = 2 if event.op == "all_reduce" else 1  # in, and out again
        return traffic_s(device, 2 * copies * (event.bytes or 0), device.memory_efficiency)

    return Prices(compute_s, staging_s)


def stored_s(device: Device, event: Event) -> float:
    """Return a stored compute event's own time, or else what its shapes take."""
    if event.duration_ns is not None:
        return event.duration_ns / 1e9
    return 0.0 if is_untimed(event) else kernel_s(device, event)


def is_untimed(event: Event) -> bool:
    return (
        event.op == COMPUTE and event.duration_ns is None and not (event.flops or event.moved_bytes)
    )
