"""When a rank's events would run on a cluster, for a workload that has no times."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from opscope.comm.blocks import Block, joined
from opscope.comm.predicting.simulation import Simulator
from opscope.comm.predicting.timeline import Timeline
from opscope.comm.viewing.tracks import Track
from opscope.store.events import Event

# A row for each event: its start, its end, and its number among the distinct ones.
_Spans = NDArray[np.float64]


def played_track(steps: Mapping[int, Block], rank: int, simulator: Simulator) -> Track:
    """Play all the steps, and unfold that of one rank. A repeated block is played once."""
    timelines = simulator.play(steps)
    step_s = max(max(timeline.ends, default=0.0) for timeline in timelines.values())
    unfolder = _Unfolder(simulator, rank)
    spans = unfolder.spans_of(timelines[rank], "")
    start_ns, end_ns, which = np.round(spans * (1e9, 1e9, 1)).astype(np.int64).T
    return Track(start_ns, end_ns, which, list(unfolder.numbers), (0, round(step_s * 1e9)))


class _Unfolder:
    def __init__(self, simulator: Simulator, rank: int) -> None:
        self.numbers: dict[Event, int] = {}
        self._simulator, self._rank = simulator, rank
        self._timelines: dict[Block, Timeline] = {}
        self._shares: dict[tuple[Block, str], _Spans] = {}

    def spans_of(self, timeline: Timeline, outer: str) -> _Spans:
        own, parts = [], []
        nodes = zip(timeline.block.nodes, timeline.starts, timeline.ends, strict=True)
        for (what, _, prefix, _), start_s, end_s in nodes:
            if isinstance(what, Block):
                # A transfer beside it makes a block longer than it is alone.
                stretch = (end_s - start_s, end_s - start_s, 1)
                shares = self._shares_of(what, joined(outer, prefix))
                parts.append(shares * stretch + (start_s, start_s, 0))
            else:
                path = joined(joined(outer, prefix), what.path)
                told = Event(what.op, path, what.phase, group=what.group, bytes=what.bytes)
                own.append((start_s, end_s, self.numbers.setdefault(told, len(self.numbers))))
        return np.concatenate([np.reshape(own, (-1, 3)), *parts])

    def _shares_of(self, block: Block, prefix: str) -> _Spans:
        """Its times run from 0 to 1."""
        if block not in self._timelines:
            self._timelines[block] = self._simulator.play({self._rank: block})[self._rank]
        if (block, prefix) not in self._shares:
            timeline = self._timelines[block]
            seconds = max(timeline.ends, default=0) or 1
            self._shares[block, prefix] = self.spans_of(timeline, prefix) / (seconds, seconds, 1)
        return self._shares[block, prefix]
