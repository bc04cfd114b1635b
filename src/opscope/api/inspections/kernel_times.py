"""Each kernel's time and waiting in one call, from the profile inside an inspection's run."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from opscope.store.run import RunFolder
from opscope.timing.choice import BEYOND_THE_MODEL, Wanted
from opscope.timing.sections import Profile, Section

# A module's path, and the name of a kernel in it or None.
Place = tuple[str, str | None]
_WAITS = ("wake_up", "barrier", "inner_wait")


@dataclass
class Spent:
    time_ns: float = 0
    wait_ns: float = 0
    backward_ns: float = 0


@dataclass
class KernelTimes:
    by_place: dict[Place, Spent] = field(default_factory=lambda: defaultdict(Spent))
    threads: int = 1
    # On a GPU, say, threads are out of sight.
    sees_waits: bool = False


def kernel_times(folder: Path, calls: int) -> KernelTimes:
    """A call may be several rounds, as a generation is."""
    found = KernelTimes()
    if not calls:
        return found
    store = RunFolder(folder)
    for section in Profile(store, Wanted()).sections:
        found.threads = max(found.threads, section.threads)
        _add(found, section, len(section.rounds) / len(store.ranks()) / calls)
    return found


def _add(found: KernelTimes, section: Section, rounds_per_call: float) -> None:
    places = section.places()
    _, means, samples = section.summed([[str(number)] for number in range(len(places))])
    found.sees_waits |= bool(2 * means["unseen"].sum() < means["time"].sum())
    # A median shrugs off a hiccup, but is fair only to rounds that are all the same.
    times_ns = np.median(samples, 1) if rounds_per_call == 1 else means["time"] * rounds_per_call
    waiting = sum(means[name] for name in _WAITS) / np.maximum(means["time"], 1)
    for (layer, path, kernel), time_ns, share in zip(
        places, times_ns.tolist(), waiting.tolist(), strict=True
    ):
        if layer in BEYOND_THE_MODEL:
            continue
        spent = found.by_place[path, kernel]
        if section.part.phase == "forward":
            spent.time_ns += time_ns
            spent.wait_ns += share * time_ns
        else:
            spent.backward_ns += time_ns
