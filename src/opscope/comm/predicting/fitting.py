"""A cluster's constants from what was measured: links from a replay, the device from kernels."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opscope.comm.predicting.cluster import Device, Link, Rate
from opscope.comm.predicting.network import Spread, bus_factor, hops
from opscope.comm.predicting.roofline import STREAMING
from opscope.errors import InputError
from opscope.store.events import COLLECTIVES, NO_STEP, Event, ranks_in
from opscope.store.run import RunFolder
from opscope.store.workloads import read_events

_SWEEP = (
    "opscope comm replay --frame collective_test --nproc 2 --end_size 67108864 "
    "--test_comm all_reduce,all_gather,reduce_scatter"
)


class Links(NamedTuple):
    devices_per_node: int
    within_node: Link
    between_nodes: Link


class Transfer(NamedTuple):
    op: str
    payload_bytes: int
    spread: Spread
    seconds: float


def fit_links(replays: Sequence[RunFolder], notify: Callable[[str], None]) -> Links:
    transfers: list[Transfer] = []
    devices_per_node = 1
    for run in replays:
        hosts = {rank: run.rank_record(rank).get("host") for rank in run.ranks()}
        if not (own := list(_transfers(run, hosts))):
            raise InputError(
                f"{run.folder}: holds no measured collective; replay some, as: {_SWEEP}"
            )
        transfers += own
        devices_per_node = max(devices_per_node, *Counter(hosts.values()).values())

    far = _fit_link(t for t in transfers if t.spread.nodes > 1)
    near = _fit_link(t for t in transfers if t.spread.nodes == 1) or far
    assert near
    if far is None:
        notify("the replay stayed on one machine, so between_nodes is a copy of within_node")
    elif near is far and devices_per_node > 1:
        notify("no group stayed on one machine, so within_node is a copy of between_nodes")
    return Links(devices_per_node, near, far or near)


def _transfers(run: RunFolder, hosts: Mapping[int, object]) -> Iterator[Transfer]:
    """A rank that comes early also waits for the others, so the quickest rank's time is taken."""
    if run.manifest.get("numbers", {}).get("events") != "measured":
        return
    times_ns: dict[tuple[str, str, int], dict[int, list[int]]] = defaultdict(dict)
    for rank in hosts:
        for e in read_events(run, rank):
            if (
                e.op in COLLECTIVES
                and e.members
                and e.bytes
                and e.duration_ns
                and e.step != NO_STEP
            ):
                times_ns[e.op, e.members, e.bytes].setdefault(rank, []).append(e.duration_ns)
    for (op, members, payload_bytes), by_rank in times_ns.items():
        on_host = Counter(hosts.get(rank) for rank in ranks_in(members))
        spread = Spread(on_host.total(), len(on_host), min(on_host.values()))
        if spread.ranks > 1:
            seconds = min(statistics.median(own) for own in by_rank.values()) / 1e9
            yield Transfer(op, payload_bytes, spread, seconds)


def _fit_link(transfers: Iterable[Transfer]) -> Link | None:
    """Fit each collective apart. One that was not replayed gets the rate of the commonest."""
    points: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for op, payload_bytes, (ranks, nodes, local), seconds in transfers:
        # Between nodes, a ring's devices on a node each bring their own share of the network.
        lanes = local if nodes > 1 and op != "all_to_all" else 1
        sent_gb = payload_bytes * bus_factor(op, ranks) / lanes / 1e9
        points[op].append((hops(op, nodes if nodes > 1 else ranks), sent_gb, seconds))
    if not points:
        return None
    rates = {op: _fit_rate(own) for op, own in points.items()}
    usual = "all_reduce" if "all_reduce" in rates else max(points, key=lambda op: len(points[op]))
    return Link(rates.pop(usual), rates)


def _fit_rate(points: list[tuple[float, float, float]]) -> Rate:
    hop_counts, sent_gb, seconds = np.array(points).T
    # Between absolute errors, which only the largest size would decide, and relative ones, by
    # which sizes that take no time to speak of would outvote it.
    weights = seconds**-0.5
    terms = np.stack([hop_counts, sent_gb], axis=1) * weights[:, None]
    (hop_s, s_per_gb), _, rank, _ = np.linalg.lstsq(terms, seconds * weights)
    if rank < 2 or hop_s < 0 or s_per_gb <= 0:
        hop_s, s_per_gb = 0.0, seconds.sum() / sent_gb.sum()
    return Rate(gb_per_s=float(1 / s_per_gb), latency_us=float(hop_s * 1e6))


def fit_device(
    seconds: Mapping[Event, float], counts: Mapping[Event, float], memory_gb: float, overlap: float
) -> Device:
    """Return the device on which each class of kernel takes, in all, as long as it did here.

    Its peaks are the best rates that were seen.
    """

    def rate(kinds: tuple[str, ...], work: str) -> float:
        chosen = [event for event in counts if event.kind in kinds]
        amount = sum(counts[event] * (getattr(event, work) or 0) for event in chosen)
        return amount / sum(counts[e] * seconds[e] for e in chosen) if amount else 0.0

    matmul = rate(("gemm", "weight_grad"), "flops")
    traffic = rate(("elementwise",), "moved_bytes")
    attention = rate(("attention",), "flops")
    update = rate(("optimizer",), "moved_bytes") or traffic

    products = [event for event in counts if event.kind not in ("elementwise", "optimizer")]
    peak = max((event.flops or 0) / seconds[event] for event in products)
    # So high that no GEMM is taken to be bound by memory, as its rate already includes that.
    streamed = ((event.moved_bytes or 0) / seconds[event] / STREAMING for event in products)
    bandwidth = max(traffic, update, *streamed)
    return Device(
        peak_tflops=peak / 1e12,
        memory_gb=memory_gb,
        memory_gb_per_s=bandwidth / 1e9,
        dtype=products[0].dtype or Device.dtype,
        matmul_efficiency=matmul / peak,
        attention_efficiency=attention / peak,
        memory_efficiency=traffic / bandwidth,
        optimizer_efficiency=update / bandwidth,
        launch_us=0.0,
        overlap_cost=overlap,
    )
