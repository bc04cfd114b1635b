"""The best times that a workload can be given: its own, or else a prediction."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.comm.predicting.cluster import BUILT_IN, H100, Cluster
from opscope.comm.predicting.prediction import is_unplaced, steps_of, stored_step
from opscope.comm.predicting.pricing import Prices, prices_of, stored_s
from opscope.comm.predicting.repeats import WHOLE_PASSES, passes_of
from opscope.comm.predicting.simulation import Simulator
from opscope.comm.saved import job_of, stored_timer
from opscope.comm.steady import steady_events
from opscope.comm.viewing.playing import played_track
from opscope.comm.viewing.rows import steady_rows
from opscope.comm.viewing.tracks import Track, clocked_track, laid_out_track
from opscope.store.events import COMPUTE
from opscope.store.run import RunFolder
from opscope.store.workloads import events_of

# Events that are not folded into blocks are played one by one.
_MOST_PLAYED = 100_000
# How far an unfinished call is drawn beyond all else, as a share of its step.
_BEYOND = 0.15
_OWN_TIMES = "Compute takes the workload's own times."


@dataclass(frozen=True)
class Timing:
    # The first is that of the rank that is described.
    tracks: dict[int, Track]
    # What they were predicted on, unless they were measured.
    cluster: str | None = None
    # What to call the time when a rank neither computes nor sends.
    idle: str = "idle"
    caveats: list[str] = field(default_factory=list)


def timing_of(
    run: RunFolder, rows: Mapping[int, pa.Table], offsets_ns: Mapping[int, int]
) -> Timing:
    """`offsets_ns` says when each rank's clock began."""
    rank, first = next(iter(rows.items()))
    if any(pc.count(own["start_ns"]).as_py() for own in rows.values()):
        tracks = {n: clocked_track(own, offsets_ns.get(n, 0)) for n, own in rows.items()}
        return Timing(_left_open(tracks))
    if pc.count(first["duration_ns"].filter(pc.not_equal(first["op"], COMPUTE))).as_py():
        track = laid_out_track(first, run.manifest["workload"].get("step_ns") or {})
        caveat = "The file has durations and no instants, so a step's rows are laid end to end."
        return Timing({rank: track}, idle="not in the file's rows", caveats=[caveat])
    about = run.manifest.get("workload") or {}
    cluster = BUILT_IN.get(about.get("cluster", ""), H100)
    return _of_job(run, rank, cluster) or _of_events(first, rank, cluster)


def _left_open(tracks: dict[int, Track]) -> dict[int, Track]:
    """A call that was entered and never left outlasts all else."""
    last_ns = max(track.end_ns.max(initial=0) for track in tracks.values())
    last_ns += round(_BEYOND * max(t.step[1] - t.step[0] for t in tracks.values())) + 1
    return {
        rank: replace(
            track,
            end_ns=np.where(track.mapped(lambda e: e.state == "entered"), last_ns, track.end_ns),
        )
        for rank, track in tracks.items()
    }


def _of_job(run: RunFolder, rank: int, cluster: Cluster) -> Timing | None:
    job = job_of(run)
    if job is None or passes_of(job) > WHOLE_PASSES:
        return None
    prices, caveats = prices_of(job, cluster.device), []
    if timer := stored_timer(run):
        prices = prices._replace(compute_s=lambda event: (timer(event) or 0) / 1e9)
        caveats.append(_OWN_TIMES)
    track = played_track(steps_of(job, rank), rank, Simulator(cluster, prices))
    return Timing({rank: track}, cluster.name, "pipeline bubble", caveats)


def _of_events(rows: pa.Table, rank: int, cluster: Cluster) -> Timing:
    rows = steady_rows(rows)[1]
    events = steady_events([e._replace(step=0) for e in events_of(rows[:_MOST_PLAYED])])
    caveats = []
    if len(events) < len(rows):
        caveats.append(f"Only the first {len(events):,} of {len(rows):,} events were played.")
    if any(event.op == COMPUTE and event.duration_ns for event in events):
        caveats.append(_OWN_TIMES)
    if any(map(is_unplaced, events)):
        caveats.append("A group of unknown size is taken to be a node.")
    if any(event.group == "pp" for event in events):
        caveats.append("This rank is played alone, so the pipeline's bubble does not show.")
    simulator = Simulator(cluster, Prices(functools.partial(stored_s, cluster.device)))
    track = played_track({rank: stored_step(events, cluster)}, rank, simulator)
    return Timing({rank: track}, cluster.name, caveats=caveats)
