"""Tells which ops ran beyond the model, for the rows of `timings`, which have no layer."""

import numpy as np

from opscope.timing.choice import BEYOND_THE_MODEL
from opscope.timing.columns import Integers, integers
from opscope.timing.reader import Chunk

# 0 is the model, and the rest follow BEYOND_THE_MODEL.
ZONES = 1 + len(BEYOND_THE_MODEL)


class Zones:
    """Of one rank. It keeps the ends of each run of ops, of which a round has only a few."""

    def __init__(self) -> None:
        self._runs = np.array([[-1], [-1], [0]])  # first op, last op and zone

    def learn(self, spans: Chunk) -> Integers:
        """Return the zone of each row."""
        zone = np.zeros(len(spans.rows), np.int64)
        for number, layer in enumerate(BEYOND_THE_MODEL, 1):
            zone[spans.has("layer", layer)] = number
        ops, zones = integers(spans.rows["op"])[zone > 0], zone[zone > 0]
        if len(ops):
            cuts = np.flatnonzero((np.diff(ops) != 1) | (np.diff(zones) != 0))
            first, last = np.append(0, cuts + 1), np.append(cuts, -1)
            runs = np.hstack([self._runs, [ops[first], ops[last], zones[first]]])
            self._runs = runs[:, np.argsort(runs[0], kind="stable")]
        return zone

    def of(self, ops: Integers) -> Integers:
        _, last, zone = self._runs[:, np.searchsorted(self._runs[0], ops, "right") - 1]
        return np.where(ops <= last, zone, 0)
