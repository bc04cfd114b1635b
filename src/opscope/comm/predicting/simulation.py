"""Playing ranks' events against the clock.

An event starts when those that it is after have ended, and when its group's earlier ones have.
Where its other ranks are played too, it also waits for them. Ranks that are not played are taken
to keep step with the one that is, as a stage's ranks do.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.comm.blocks import Block
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.network import Spread, spread_of, transfer_s
from opscope.comm.predicting.pricing import Prices
from opscope.comm.predicting.timeline import Cost, Timeline
from opscope.errors import InputError
from opscope.store.events import COMPUTE, TRANSFERS, Event, ranks_in

_PENDING = -1.0


class _Entry(NamedTuple):
    """A rank that has reached a transfer, and waits for the others in it."""

    timeline: Timeline
    position: int
    ready_s: float


@dataclass
class _Meeting:
    """Where played ranks meet: one direction between two of them, or one group."""

    waiting: dict[int, deque[_Entry]] = field(default_factory=lambda: defaultdict(deque))
    free_s: float = 0.0

    def enter(self, rank: int, entry: _Entry, parties: int) -> None:
        self.waiting[rank].append(entry)
        if len(self.waiting) < parties or not all(self.waiting.values()):
            return
        entries = [queue.popleft() for queue in self.waiting.values()]
        start_s = max(self.free_s, *[entry.ready_s for entry in entries])
        self.free_s = start_s + max([t.costs[position].seconds for t, position, _ in entries])
        for timeline, position, _ in entries:
            timeline.starts[position], timeline.ends[position] = start_s, self.free_s


class Simulator:
    """Remembers what events and blocks cost, so that a repeated layer is played once."""

    def __init__(self, cluster: Cluster, prices: Prices) -> None:
        self._cluster = cluster
        self._prices = prices
        self._block_costs: dict[tuple[Block, int], Cost] = {}
        self._spreads: dict[str, Spread] = {}

    def play(self, steps: Mapping[int, Block]) -> dict[int, Timeline]:
        """Return when each node of each rank's block runs."""
        timelines = {rank: self._priced(step, rank) for rank, step in steps.items()}
        meetings: dict[object, _Meeting] = defaultdict(_Meeting)
        running = {rank: self._advance(rank, timelines, meetings) for rank in steps}
        stopped_at: dict[int, int] = {}
        while running:
            before = dict(stopped_at)
            for rank, progress in list(running.items()):
                stopped_at[rank] = next(progress, -1)
                if stopped_at[rank] < 0:
                    del running[rank]
            if stopped_at == before:
                raise _deadlock({rank: timelines[rank] for rank in running})
        return timelines

    def _priced(self, block: Block, rank: int) -> Timeline:
        # By identity, as events that were read from a run hold lists.
        distinct = {id(node.what): node.what for node in block.nodes}
        cost_of = {key: self.cost(what, rank) for key, what in distinct.items()}
        costs = [cost_of[id(node.what)] for node in block.nodes]
        return Timeline(block, costs, [_PENDING] * len(costs), [_PENDING] * len(costs))

    def cost(self, what: Event | Block, rank: int) -> Cost:
        """Return what it takes when it runs alone."""
        if isinstance(what, Block):
            if (what, rank) not in self._block_costs:
                self._block_costs[what, rank] = self.play({rank: what})[rank].total()
            return self._block_costs[what, rank]
        if what.op == COMPUTE:
            seconds = self._prices.compute_s(what)
            is_backward = what.phase in ("recompute", "backward")
            return Cost(seconds, seconds, {}, turn_s=0.0 if is_backward else None)
        seconds = transfer_s(self._cluster, what.op, _load_bytes(what), self._spread(what, rank))
        staging_s = self._prices.staging_s(what)
        return Cost(
            seconds + staging_s, 0.0, {what.group or "other": seconds + staging_s}, staging_s
        )

    def _spread(self, event: Event, rank: int) -> Spread:
        devices_per_node = self._cluster.devices_per_node
        if event.op in TRANSFERS:
            # Of an unknown peer, the worse is assumed.
            peer = rank + devices_per_node if event.peer is None else event.peer
            return spread_of((rank, peer), devices_per_node)
        members = event.members or str(rank)
        if members not in self._spreads:
            self._spreads[members] = spread_of(ranks_in(members), devices_per_node)
        return self._spreads[members]

    def _advance(
        self, rank: int, timelines: Mapping[int, Timeline], meetings: dict[object, _Meeting]
    ) -> Iterator[int]:
        """Go through a rank's nodes, and yield the position whenever another rank is awaited."""
        timeline = timelines[rank]
        starts, ends, costs = timeline.starts, timeline.ends, timeline.costs
        overlap_cost = self._cluster.device.overlap_cost
        latest: dict[object, int] = {}  # each queue's newest node
        under_way: list[int] = []
        computing_until_s = 0.0

        for position, (what, after, _, _) in enumerate(timeline.block.nodes):
            ready_s = 0.0
            for awaited in after:
                while ends[awaited] == _PENDING:
                    yield position
                ready_s = max(ready_s, ends[awaited])
            seconds = costs[position].seconds

            if costs[position].compute_s:
                ready_s = max(ready_s, computing_until_s)
                if under_way := [other for other in under_way if ends[other] > ready_s]:
                    shared_s = min(seconds, max(ends[other] for other in under_way) - ready_s)
                    seconds += overlap_cost * shared_s
                    for other in under_way:
                        ends[other] += overlap_cost * shared_s
                starts[position] = ready_s
                ends[position] = computing_until_s = ready_s + seconds
                continue

            if staging_s := costs[position].staging_s:
                ready_s = max(ready_s, computing_until_s)
                computing_until_s = ready_s + staging_s
            queue, others = _queue_of(what, rank, timelines)
            if queue in latest:
                ready_s = max(ready_s, ends[latest[queue]])
            if others:
                meetings[queue].enter(rank, _Entry(timeline, position, ready_s), others + 1)
                if isinstance(queue, tuple):
                    continue  # A transfer is posted with others, which its peer may need first.
                while ends[position] == _PENDING:
                    yield position
            else:
                starts[position], ends[position] = ready_s, ready_s + seconds
            latest[queue] = position
            under_way.append(position)

        while _PENDING in ends:
            yield len(ends) + ends.index(_PENDING)


def _queue_of(what: Event | Block, rank: int, played: Mapping[int, Timeline]) -> tuple[object, int]:
    """Return what names the queue that a transfer joins, and how many other played ranks do."""
    if isinstance(what, Block):
        return _queue_of(what.nodes[0].what, rank, {})
    if what.op in TRANSFERS:
        ends = (rank, what.peer) if what.op == "send" else (what.peer, rank)
        return ends, int(what.peer != rank and what.peer in played)
    if what.members is None or len(played) < 2:
        return what.members, 0
    members = ranks_in(what.members)
    return what.members, sum(other != rank and other in members for other in played)


def _load_bytes(event: Event) -> float:
    """An uneven exchange lasts as long as its heavier direction."""
    if event.op == "all_to_all" and event.recv_splits:
        return max(event.bytes or 0, sum(event.recv_splits))
    return event.bytes or 0


def _deadlock(stuck: Mapping[int, Timeline]) -> InputError:
    rank, timeline = next(iter(stuck.items()))
    node = timeline.block.nodes[timeline.ends.index(_PENDING)]
    assert isinstance(node.what, Event)  # a block never waits for another rank
    other = f"rank {node.what.peer}" if node.what.op in TRANSFERS else f"ranks {node.what.members}"
    return InputError(
        f"the workload never ends: rank {rank} waits for {other} in {node.what.op} at "
        f'"{node.what.path}"; give a run whose ranks all finished'
    )
