"""What the ranks check together before any allocates or sends: that it fits, and matches up."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opscope.comm.replaying.schedule import OPS, buffer_sizes
from opscope.errors import InputError
from opscope.messages import size_text
from opscope.store.events import COMPUTE, TRANSFERS, Event, ranks_in


@dataclass(frozen=True)
class Offer:
    """What one rank brings to one workload."""

    # Whose memory it uses: a machine's, or a GPU's.
    place: str
    free_bytes: int
    needed_bytes: int
    # By the ranks that must agree on it: a digest of the series of calls.
    series: dict[str, str]
    groups: list[str]


def series_of(events: Sequence[Event], rank: int, world_size: int) -> dict[str, str]:
    calls: dict[str, list[object]] = defaultdict(list)
    for event in events:
        if event.op == COMPUTE:
            continue
        _check(event, rank, world_size)
        if event.op in TRANSFERS:
            ends = (rank, event.peer) if event.op == "send" else (event.peer, rank)
            calls["{},{} in {}".format(*ends, event.members)].append(buffer_sizes(event))
        else:
            sizes = None if event.send_splits and event.recv_splits else buffer_sizes(event)
            calls[event.members or ""].append(
                (event.op, event.peer, None if event.op == "all_to_all" else sizes)
            )
    return {
        ranks: f"{len(series)} calls, {hashlib.sha256(repr(series).encode()).hexdigest()[:12]}"
        for ranks, series in calls.items()
    }


def _check(event: Event, rank: int, world_size: int) -> None:
    members = ranks_in(event.members) if event.members else ()
    problem = None
    if event.op not in OPS:
        problem = f"only {', '.join(OPS)} can be replayed"
    elif rank not in members or max(members) >= world_size:
        problem = f"its group, {event.members}, is not one of this rank's among {world_size}"
    elif event.op in TRANSFERS and (event.peer not in members or event.peer == rank):
        problem = f"its peer, {event.peer}, is no other member of its group"
    if problem:
        raise InputError(f"event {event.event} of rank {rank} is {event.op}, and {problem}")


def check_offers(name: str, offers: Sequence[Offer], scale: float) -> None:
    """`offers` are in the order of the ranks."""
    for ranks, (rank, digest) in _first_claims(offers).items():
        for other in ranks_in(ranks.partition(" ")[0]):
            if (theirs := offers[other].series.get(ranks, "0 calls")) != digest:
                counts = digest.partition(",")[0], theirs.partition(",")[0]
                how = "differ in kind or size" if len(set(counts)) == 1 else "are {} and {}"
                raise InputError(
                    f"{name} would hang: what ranks {rank} and {other} do between ranks {ranks} "
                    f"{how.format(*counts)}; replay a run whose ranks all finished a step"
                )
    needed: Counter[str] = Counter()
    for offer in offers:
        needed[offer.place] += offer.needed_bytes
    tightest = max(offers, key=lambda offer: needed[offer.place] / max(offer.free_bytes, 1))
    need, free = needed[tightest.place], tightest.free_bytes
    if need > free:
        raise InputError(
            f"{name} needs {size_text(need)} on {tightest.place}, which has {size_text(free)} "
            f"free; shrink it with --scale {scale * free / need / 2:.1g}, or use more machines"
        )


def _first_claims(offers: Sequence[Offer]) -> dict[str, tuple[int, str]]:
    claims: dict[str, tuple[int, str]] = {}
    for rank, offer in enumerate(offers):
        for ranks, digest in offer.series.items():
            claims.setdefault(ranks, (rank, digest))
    return claims
