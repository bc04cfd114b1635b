"""When a rank's nodes ran, and where its time went."""

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from opscope.comm.blocks import Block


class Cost(NamedTuple):
    """What is neither compute nor exposed is spent waiting for other ranks."""

    seconds: float
    compute_s: float
    exposed_s: dict[str, float]  # communication that no compute hides, by group
    staging_s: float = 0.0  # the start of a transfer, during which nothing else computes
    turn_s: float | None = None  # when backward begins, if it does


@dataclass(frozen=True)
class Timeline:
    """Each list has an entry for each node of the block."""

    block: Block
    costs: list[Cost]  # of the node when it runs alone
    starts: list[float]
    ends: list[float]

    @property
    def compute_s(self) -> float:
        return sum(cost.compute_s for cost in self.costs)

    def total(self) -> Cost:
        exposed_s: dict[str, float] = defaultdict(float)
        computing, sending = [], []
        for start_s, end_s, cost in zip(self.starts, self.ends, self.costs, strict=True):
            if cost.compute_s:
                computing.append((start_s, end_s, cost))
            elif cost.exposed_s:
                sending.append((start_s, end_s, next(iter(cost.exposed_s))))

        begun = [start_s for start_s, _, _ in computing]
        busy_before = [0.0, *itertools.accumulate(end - start for start, end, _ in computing)]

        def busy_until(time_s: float) -> float:
            count = bisect.bisect_right(begun, time_s)
            return busy_before[count] - max(0.0, computing[count - 1][1] - time_s) if count else 0.0

        covered_s = 0.0
        hidden_s: dict[str, float] = defaultdict(float)
        for start_s, end_s, group in sorted(sending):
            if end_s > (start_s := max(start_s, covered_s)):
                beside_s = busy_until(end_s) - busy_until(start_s)
                hidden_s[group] += beside_s
                exposed_s[group] += end_s - start_s - beside_s
                covered_s = end_s

        # What hidden transfers took from the compute beside them is theirs too.
        lost_s = busy_before[-1] - sum(cost.seconds for _, _, cost in computing)
        if (all_hidden_s := sum(hidden_s.values())) > 0:
            for group, seconds in hidden_s.items():
                exposed_s[group] += lost_s * seconds / all_hidden_s
        for _, _, cost in computing:
            for group, seconds in cost.exposed_s.items():
                exposed_s[group] += seconds
        turns_s = (start + cost.turn_s for start, _, cost in computing if cost.turn_s is not None)
        seconds = max(self.ends, default=0.0)
        return Cost(seconds, self.compute_s, dict(exposed_s), turn_s=next(turns_s, None))
