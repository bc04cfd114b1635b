"""What a rank does at each instant, where its events overlap."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.comm.viewing.tracks import Track, Window
from opscope.store.events import COMPUTE

Numbers = NDArray[np.int64]

NOTHING = -1


class Stretches(NamedTuple):
    """They follow one another, and each names a span of the track, or `NOTHING`."""

    start_ns: Numbers
    end_ns: Numbers
    span: Numbers


class Split(NamedTuple):
    """The parts of a step, which add up to it."""

    compute_ns: float
    # Compute with communication beside it.
    overlapped_ns: float
    exposed_ns: dict[str, float]
    idle_ns: float

    @property
    def step_ns(self) -> float:
        return self.compute_ns + self.overlapped_ns + sum(self.exposed_ns.values()) + self.idle_ns


def in_turn(track: Track, is_chosen: NDArray[np.bool_]) -> Stretches:
    """Give the chosen spans one at a time: each from where those before it have ended."""
    spans = np.flatnonzero(is_chosen)
    spans = spans[np.argsort(track.start_ns[spans], kind="stable")]
    start_ns, end_ns = track.start_ns[spans], track.end_ns[spans]
    start_ns[1:] = np.maximum(start_ns[1:], np.maximum.accumulate(end_ns)[:-1])
    is_left = end_ns > start_ns
    return Stretches(start_ns[is_left], end_ns[is_left], spans[is_left])


def foremost(track: Track, window: Window) -> Stretches:
    """Fill the window with compute, else with the communication that is exposed."""
    edges_ns, computing, sending = _instants(track, window)
    span = np.where(computing == NOTHING, sending, computing)
    firsts = np.flatnonzero(np.diff(span, prepend=NOTHING - 1))
    return Stretches(edges_ns[firsts], np.append(edges_ns[firsts], edges_ns[-1])[1:], span[firsts])


def split_of(track: Track) -> Split:
    edges_ns, computing, sending = _instants(track, track.step)
    lengths_ns, computes, sends = np.diff(edges_ns), computing != NOTHING, sending != NOTHING
    groups = list(dict.fromkeys(event.group or "other" for event in track.events))
    group = track.mapped(lambda event: groups.index(event.group or "other"))
    is_exposed = sends & ~computes
    exposed_ns = np.bincount(group[sending[is_exposed]], lengths_ns[is_exposed]).tolist()
    return Split(
        float(lengths_ns[computes & ~sends].sum()),
        float(lengths_ns[computes & sends].sum()),
        {groups[n]: ns for n, ns in sorted(enumerate(exposed_ns), key=lambda e: -e[1]) if ns},
        float(lengths_ns[~computes & ~sends].sum()),
    )


def _instants(track: Track, window: Window) -> tuple[Numbers, Numbers, Numbers]:
    """Return each instant at which something changes, and what then computes and sends."""
    is_compute = track.mapped(lambda event: event.op == COMPUTE).astype(bool)
    compute, sent = in_turn(track, is_compute), in_turn(track, ~is_compute)
    edges_ns = np.sort(np.concatenate([*compute[:2], *sent[:2], window]).clip(*window))
    edges_ns = edges_ns[np.diff(edges_ns, prepend=edges_ns[0] - 1) > 0]
    return edges_ns, _running(compute, edges_ns[:-1]), _running(sent, edges_ns[:-1])


def _running(stretches: Stretches, instants_ns: Numbers) -> Numbers:
    # Before the first, -1 finds what is appended.
    latest = np.searchsorted(stretches.start_ns, instants_ns, side="right") - 1
    is_running = np.append(stretches.end_ns, 0)[latest] > instants_ns
    return np.where(is_running, np.append(stretches.span, NOTHING)[latest], NOTHING)
