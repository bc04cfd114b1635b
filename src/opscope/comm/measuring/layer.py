"""Timing every kernel of a job on this device."""

import contextlib
import dataclasses
import statistics
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from opscope.comm.job import Job
from opscope.comm.measuring.stopwatch import Measured, time_kernels
from opscope.comm.predicting.sections import (
    SECTIONS,
    Part,
    part_of,
    sample_of,
    shapes_text,
    totals_by_part,
)
from opscope.errors import InputError
from opscope.formats.aiob import ComputeTimes, Section, Timing
from opscope.store.events import Event
from opscope.store.host_memory import host_bytes
from opscope.store.manifest import describe_hardware

# As in AICB, a sample this many times the fastest was interrupted.
_OUTLIER = 3
_NEIGHBOUR_SIDE = 768


@dataclass(frozen=True)
class Measurement:
    job: Job
    device: str
    memory_bytes: int
    counts: dict[Event, float]  # how often each kernel runs within its section
    kernels: dict[Event, Measured]  # those, and fused attention even where the job has none

    def mean_s(self, event: Event) -> float:
        return statistics.fmean(self._samples(event))

    def scales(self) -> dict[str, float]:
        """For each section that was timed in part, the most that a time was multiplied by."""
        scales: dict[str, float] = {}
        for event in self.counts:
            section = part_of(event).section
            scales[section] = max(scales.get(section, 1), self.kernels[event].scale)
        return {section: scale for section, scale in scales.items() if scale > 1}

    def times(self) -> ComputeTimes:
        summaries = (lambda e: max(self._samples(e)), lambda e: min(self._samples(e)), self.mean_s)
        totals = [totals_by_part(self.counts, summary) for summary in summaries]
        timings = {part: Timing(*(1e6 * total[part] for total in totals)) for part in totals[0]}
        sections = {
            name: Section(timings[Part(name, False)], timings.get(Part(name, True)))
            for name in SECTIONS
            if Part(name, False) in timings
        }
        notes = {"device": self.device, "shapes": shapes_text(self.job)}
        if scales := self.scales():
            notes["scaled"] = " ".join(f"{name}=x{scale:.0f}" for name, scale in scales.items())
        return ComputeTimes(sections, len(next(iter(self.kernels.values())).seconds), notes)

    def _samples(self, event: Event) -> list[float]:
        seconds = self.kernels[event].seconds
        return [sample for sample in seconds if sample <= _OUTLIER * min(seconds)]


def measure(
    job: Job, device: torch.device, progress: Callable[[float, str], None], neighbours: int = 0
) -> Measurement:
    """`neighbours` are the other ranks that would share a CPU's caches, memory and power."""
    counts = sample_of(job)
    fused = sample_of(dataclasses.replace(job, flash_attention=True))
    attention = [event for event in fused if event.kind == "attention"]
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory_bytes = properties.name, properties.total_memory
        context: contextlib.AbstractContextManager[object] = torch.cuda.device(device)
    else:
        name = f"{describe_hardware()['cpu']}, threads={torch.get_num_threads()}"
        memory_bytes = host_bytes() // (1 + neighbours)
        context = _busy(neighbours, getattr(torch, job.dtype))
    with context, torch.enable_grad():
        kernels = time_kernels([*counts, *attention], device, job.model, progress)
    return Measurement(job, name, memory_bytes, counts, kernels)


def device_named(name: str | None) -> torch.device:
    if name is None:
        name = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f'--device: "{name}" cannot be measured; use cpu, cuda or cuda:N')
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f'--device: this machine has no "{name}"; use --device cpu')
    return torch.device("cuda", int(index or 0))


@contextlib.contextmanager
def _busy(neighbours: int, dtype: torch.dtype) -> Iterator[None]:
    done = threading.Event()

    def multiply() -> None:
        matrix = torch.rand(_NEIGHBOUR_SIDE, _NEIGHBOUR_SIDE, dtype=dtype)
        while not done.is_set():
            torch.mm(matrix, matrix)

    threads = [threading.Thread(target=multiply) for _ in range(neighbours)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
