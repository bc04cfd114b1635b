"""Ranks ops by the time that they lose against ideal scaling, and says why they lose it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from opscope.messages import counted
from opscope.store.run import RunFolder
from opscope.timing.columns import Numbers
from opscope.timing.machine import Peaks, peaks_of
from opscope.timing.sections import Grouping, Groups, Profile, Section
from opscope.timing.spread import spread_of

# An op that draws this much of the peak bandwidth is held back by it: few kernels reach more.
_MEMORY_BOUND_SHARE = 0.5


@dataclass(frozen=True)
class Loss:
    name: str
    time_ns: dict[int, float]  # per round, by thread count
    speed_up: float
    lost_ns: float  # at the most threads, against ideal scaling from the fewest
    reason: str | None
    lost_ns_by_reason: dict[str, float]


@dataclass(frozen=True)
class SectionScaling:
    name: str
    is_warm_up: bool
    rounds: int
    round_ns: dict[int, float]
    speed_up: float
    ideal_speed_up: float
    lost_ns: float
    lost_ns_by_reason: dict[str, float]
    losses: list[Loss]


@dataclass(frozen=True)
class Scaling:
    folder: Path
    threads: list[int]
    by: Grouping
    notices: list[str]
    sections: list[SectionScaling]


def scaling_of(folder: Path, profiles: list[Profile], by: Grouping) -> Scaling:
    """Compare runs of one program. Their thread counts are those that were really in force."""
    sections, notices = [], []
    for section in profiles[-1].sections:
        runs = {s.threads: s for p in profiles if (s := p.section_like(section)) and s.threads}
        if len(runs) > 1:
            peaks = peaks_of(runs[max(runs)].ledger.reader.store, max(runs))
            sections.append(_scaling(dict(sorted(runs.items())), by, peaks))
        else:
            notices.append(
                f"{section.name} did not run with two different thread counts; if the program sets "
                "its own, take that out"
            )
    if dropped := sum(profile.reader.rounds.dropped_events for profile in profiles):
        notices.append(f"{dropped:,} events were dropped, so some times are too low")
    threads = sorted({count for section in sections for count in section.round_ns})
    if threads:
        notices += _shared_cores(profiles[-1].store, threads[-1])
    return Scaling(folder, threads, by, notices, sections)


def _shared_cores(store: RunFolder, threads: int) -> list[str]:
    """Threads that take turns on a core wait for each other, which looks like the ops' fault."""
    cores, peaks = store.manifest.get("hardware", {}).get("cores"), peaks_of(store, threads)
    if isinstance(cores, int) and threads > cores:
        return [f"{threads} threads had to share {counted(cores, 'core')}, so waits are long"]
    if peaks and peaks.was_busy:
        return ["other programs had the cores as the peaks were measured; waits may be long"]
    return []


def _scaling(runs: dict[int, Section], by: Grouping, peaks: Peaks | None) -> SectionScaling:
    fewest, most = min(runs), max(runs)
    ideal = fewest / most
    round_ns = {n: float(np.median(section.round_ns())) for n, section in runs.items()}
    # Reasons are found for each op and then added up, since a layer has several.
    ops = {n: section.grouped("op") for n, section in runs.items()}
    names = list(dict.fromkeys(name for groups in ops.values() for name in groups.names))
    parts = {n: _typical(groups, names) for n, groups in ops.items()}
    reasons = _lost_by_reason(parts[fewest], parts[most], ideal, peaks)

    group_of = {op: name for section in runs.values() for op, name in section.groups_of_ops(by)}
    members = defaultdict(list)
    for position, name in enumerate(names):
        members[group_of[name]].append(position)

    def loss(name: str, positions: list[int]) -> Loss:
        time_ns = {n: float(found["time"][positions].sum()) for n, found in parts.items()}
        lost = {reason: float(ns[positions].sum()) for reason, ns in reasons.items()}
        lost = {reason: ns for reason, ns in sorted(lost.items(), key=lambda x: -x[1]) if ns > 0}
        lost_ns = time_ns[most] - time_ns[fewest] * ideal
        reason = next(iter(lost), None) if lost_ns > 0 else None
        return Loss(name, time_ns, time_ns[fewest] / max(time_ns[most], 1), lost_ns, reason, lost)

    all_ops = loss("", list(range(len(names))))
    lost, lost_ns = all_ops.lost_ns_by_reason, round_ns[most] - round_ns[fewest] * ideal
    between = {n: np.median(s.round_ns() - s.per_round("ops")) for n, s in runs.items()}
    reader = runs[most].ledger.reader
    rest = "all else" if reader.wanted.is_partial or reader.rounds.is_partial else "between ops"
    lost[rest] = float(between[most] - between[fewest] * ideal)
    # A stall that hits another op in every round is in the round's median, but in no op's.
    lost["stalls"] = round(lost_ns - all_ops.lost_ns - lost[rest])
    return SectionScaling(
        name=runs[most].name,
        is_warm_up=any(section.part.is_warm_up for section in runs.values()),
        rounds=min(len(section.rounds) for section in runs.values()),
        round_ns=round_ns,
        speed_up=round_ns[fewest] / max(round_ns[most], 1),
        ideal_speed_up=1 / ideal,
        lost_ns=lost_ns,
        lost_ns_by_reason={k: ns for k, ns in sorted(lost.items(), key=lambda x: -x[1]) if ns > 0},
        losses=sorted((loss(*group) for group in members.items()), key=lambda x: -x.lost_ns),
    )


def _typical(groups: Groups, names: list[str]) -> dict[str, Numbers]:
    """Return each op's parts in a typical round, in the order of `names`; 0 if it did not run."""
    scale = spread_of(groups.samples).typical / np.maximum(groups.means["time"], 1)
    positions = {name: n for n, name in enumerate(groups.names)}
    order = [positions.get(name, -1) for name in names]
    return {
        part: np.append(values if part in ("flops", "bytes") else values * scale, 0)[order]
        for part, values in groups.means.items()
    }


def _lost_by_reason(
    before: dict[str, Numbers], after: dict[str, Numbers], ideal: float, peaks: Peaks | None
) -> dict[str, Numbers]:
    lost = np.maximum(after["time"] - before["time"] * ideal, 0)
    waits = after["wake_up"] + after["barrier"] + after["inner_wait"]
    reasons = {
        "serial": after["serial"] * (1 - ideal) + after["alone"],
        "unbalanced": after["imbalance"] - after["alone"],
        "synchronisation": waits - after["imbalance"],
    }
    # The rest is work that got slower. Where the parts come to more than was lost, none did.
    explained = sum(reasons.values())
    scale = np.minimum(lost / np.maximum(explained, 1), 1)
    reasons = {reason: ns * scale for reason, ns in reasons.items()}
    rest = np.maximum(lost - explained, 0)

    is_memory = _is_memory_bound(after, peaks)
    is_unseen = after["unseen"] * 2 > after["time"]
    reasons["memory"] = rest * is_memory
    reasons["unseen"] = rest * (~is_memory & is_unseen)
    # Without a region, nothing but the op itself can have got slower.
    is_serial = ~is_memory & ~is_unseen & (after["serial"] > after["work"])
    reasons["serial"] += rest * is_serial
    reasons["contention"] = rest * (~is_memory & ~is_unseen & ~is_serial)
    return reasons


def _is_memory_bound(op: dict[str, Numbers], peaks: Peaks | None) -> NDArray[np.bool_]:
    if peaks is None:
        return np.zeros(len(op["time"]), bool)
    memory_ns = op["bytes"] * 1e9 / peaks.bytes_per_s
    arithmetic_ns = op["flops"] * 1e9 / peaks.flops_per_s
    shared_ns = op["work"] + op["unseen"]
    is_shared = (shared_ns > op["serial"]) & (op["on_device"] == 0)
    is_near_peak = memory_ns > shared_ns * _MEMORY_BOUND_SHARE
    return np.asarray(is_shared & is_near_peak & (memory_ns > arithmetic_ns))
