"""Where a profile's time went. Every time is a mean per round, without opscope's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opscope.timing.machine import Peaks, peaks_of
from opscope.timing.sections import PARTS, Grouping, Groups, Pause, Profile, Section
from opscope.timing.spread import spread_of

_THREAD_PARTS = ("work", "wake_up", "barrier", "inner_wait")
# A pause between two ops is worth naming from this share of the round, and this time.
_PAUSE_SHARE, _PAUSE_NS = 0.1, 1e6


@dataclass(frozen=True)
class Row:
    name: str
    calls: float
    time_ns: float
    share: float  # of the round
    # These six add up to `time_ns`.
    work_ns: float
    serial_ns: float
    wake_up_ns: float
    barrier_ns: float
    inner_wait_ns: float
    unseen_ns: float
    flops_per_s: float | None
    bytes_per_s: float | None
    flops_of_peak: float | None
    bytes_of_peak: float | None
    peak_memory_bytes: int | None


@dataclass(frozen=True)
class ThreadRow:
    rank: int
    thread: int
    work_ns: float
    serial_ns: float
    wake_up_ns: float
    barrier_ns: float
    inner_wait_ns: float
    idle_ns: float  # while ops ran without it


@dataclass(frozen=True)
class SectionSummary:
    name: str
    stage: str
    phase: str
    rounds: int
    warm_up_left_out: int
    layers_left_out: list[str]  # since they ran only in warm-up
    is_warm_up: bool
    threads: int | None  # in most rounds
    other_thread_counts: list[int]
    tokens: float | None
    round_ns: float
    median_ns: float
    spread_ns: float
    round_ns_by_rank: dict[int, float]
    ops: Row
    between_ops_ns: float
    long_pause: Pause | None  # if one takes much of that
    own_ns: float
    fused: float
    skipped: float
    unseen_ns_by_backend: dict[str, float]
    peak_flops_per_s: float | None
    peak_bytes_per_s: float | None
    peaks_may_be_low: bool  # since other programs ran while they were measured
    by: dict[str, list[Row]]
    by_thread: list[ThreadRow]


@dataclass(frozen=True)
class Summary:
    folder: Path
    runtime: str
    is_partial: bool  # whether only some of the ops were asked for
    dropped_events: int
    unfinished_ranks: list[int]
    notices: list[str]
    sections: list[SectionSummary]

    def main_section(self) -> SectionSummary:
        """Return the one that took longest in all, with warm-up as a last resort."""
        return max(self.sections, key=lambda s: (not s.is_warm_up, s.ops.time_ns * s.rounds))


def summarise(profile: Profile, groupings: Sequence[Grouping]) -> Summary:
    store = profile.store
    records = {rank: store.rank_record(rank) for rank in store.ranks()}
    return Summary(
        folder=store.folder,
        runtime=profile.reader.rounds.runtime,
        is_partial=profile.reader.wanted.is_partial or profile.reader.rounds.is_partial,
        dropped_events=profile.reader.rounds.dropped_events,
        unfinished_ranks=[n for n, record in records.items() if record["status"] != "complete"],
        notices=store.notices(),
        sections=[
            _summarise(section, groupings, peaks_of(store, section.threads))
            for section in profile.sections
        ],
    )


def _summarise(
    section: Section, groupings: Sequence[Grouping], peaks: Peaks | None
) -> SectionSummary:
    times = section.round_ns()
    round_ns, spread = float(times.mean()), spread_of(times[None])
    ranks = np.array([rank for rank, _ in section.rounds])
    (ops,) = rows_of(section.grouped(None), round_ns, peaks)
    unseen = section.ledger.unseen_ns.items()
    return SectionSummary(
        name=section.name,
        stage=section.part.stage,
        phase=section.part.phase,
        rounds=len({round for _, round in section.rounds}),
        warm_up_left_out=section.warm_up_left_out(),
        layers_left_out=section.layers_left_out(),
        is_warm_up=section.part.is_warm_up,
        threads=section.threads or None,
        other_thread_counts=[count for count in section.thread_counts[1:] if count],
        tokens=section.tokens or None,
        round_ns=round_ns,
        median_ns=float(spread.typical[0]),
        spread_ns=float(spread.spread[0]),
        round_ns_by_rank={int(n): float(times[ranks == n].mean()) for n in np.unique(ranks)},
        ops=ops,
        between_ops_ns=max(round_ns - ops.time_ns, 0),
        long_pause=_long_pause(section, round_ns, round_ns - ops.time_ns),
        own_ns=float(section.per_round("own").mean()),
        fused=float(section.per_round("fused").mean()),
        skipped=float(section.per_round("skipped").mean()),
        unseen_ns_by_backend={
            backend: ns / len(times)
            for (part, backend), ns in unseen
            if part == section.number and ns
        },
        peak_flops_per_s=peaks.flops_per_s if peaks else None,
        peak_bytes_per_s=peaks.bytes_per_s if peaks else None,
        peaks_may_be_low=bool(peaks and peaks.was_busy),
        by={by: rows_of(section.grouped(by), round_ns, peaks) for by in groupings},
        by_thread=[row for rank in np.unique(ranks) for row in _thread_rows(section, int(rank))],
    )


def _long_pause(section: Section, round_ns: float, between_ns: float) -> Pause | None:
    reader, least_ns = section.ledger.reader, max(round_ns * _PAUSE_SHARE, _PAUSE_NS)
    if reader.wanted.is_partial or reader.rounds.is_partial or between_ns < least_ns:
        return None
    pause = section.longest_pause()
    # opscope's own work falls between ops too, and the rows do not say between which.
    time_ns = min(pause.time_ns, between_ns)
    is_long = pause.time_ns - section.per_round("own").mean() >= least_ns
    return replace(pause, time_ns=time_ns) if is_long else None


def rows_of(groups: Groups, round_ns: float, peaks: Peaks | None) -> list[Row]:
    means = {name: values.tolist() for name, values in groups.means.items()}

    def row(n: int) -> Row:
        time_ns, memory = means["time"][n], int(means["memory"][n])
        flops, moved = (means[name][n] * 1e9 / max(time_ns, 1) for name in ("flops", "bytes"))
        # The peaks are the CPU's, and say nothing of a device.
        known = peaks if means["on_device"][n] * 2 <= time_ns else None
        return Row(
            name=groups.names[n],
            calls=means["calls"][n],
            time_ns=time_ns,
            share=time_ns / max(round_ns, 1),
            **{f"{part}_ns": means[part][n] for part in (*PARTS, "serial")},
            flops_per_s=flops or None,
            bytes_per_s=moved or None,
            flops_of_peak=flops / known.flops_per_s if known and flops else None,
            bytes_of_peak=moved / known.bytes_per_s if known and moved else None,
            peak_memory_bytes=memory - 1 if memory else None,
        )

    return sorted(map(row, range(len(groups.names))), key=lambda found: -found.time_ns)


def _thread_rows(section: Section, rank: int) -> list[ThreadRow]:
    ledger = section.ledger
    is_its = np.array([found == rank for found, _ in section.rounds])
    ops_ns, unseen_ns, parallel_ns = (
        float(section.per_round(name)[is_its].mean()) for name in ("ops", "unseen", "parallel")
    )
    seen_ns = ops_ns - unseen_ns
    if seen_ns <= 0:
        return []
    numbers = {key[2]: n for key, n in ledger.threads.items() if key[:2] == (section.number, rank)}
    columns = {name: ledger.by_thread.column(name, len(ledger.threads)) for name in _THREAD_PARTS}

    def row(thread: int) -> ThreadRow:
        times = {
            f"{name}_ns": float(column[numbers[thread]] / is_its.sum())
            if thread in numbers
            else 0.0
            for name, column in columns.items()
        }
        times["serial_ns"] = 0.0 if thread else max(seen_ns - parallel_ns, 0.0)
        return ThreadRow(rank, thread, **times, idle_ns=max(seen_ns - sum(times.values()), 0.0))

    return [row(thread) for thread in sorted({0, *range(section.threads), *numbers})]
