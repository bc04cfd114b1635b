"""What each thread of a profile did: along a timeline, and in sum."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from opscope.report.page.cards import Axis, Chart, Series, Spans, Timeline, Tone
from opscope.timing.lanes import KINDS, Lane, Lanes
from opscope.timing.sections import Profile, Section
from opscope.timing.summary import SectionSummary

# A screen holds about this many lanes, and a gigabyte of memory this many threads' shares of ops.
_MOST_LANES, _MOST_SHARES = 96, 2_500_000
_MOST_BARS = 64
_TONES: dict[str, Tone] = {
    "round or layer": "muted",
    "work": "good",
    "wake-up": "warn",
    "barrier": "bad",
    "idle": "muted",
    "threads unseen": "muted",
}


def timeline(profile: Profile, main: Section) -> Timeline:
    every_rank = sorted({rank for section in profile.sections for rank, _ in section.rounds})
    # The main section's ranks come first, since a pipeline's stages may differ.
    ranks = list(dict.fromkeys([*(rank for rank, _ in main.rounds), *every_rank]))
    ranks = ranks[: max(1, _MOST_LANES // (max(main.threads, 1) + 2))]
    last_round = max(_last_round(main, ranks), main.rounds[0][1])
    found = Lanes(profile.reader, ranks, last_round)

    by_time = (main.rounds[n] for n in np.argsort(main.round_ns()))
    drawn = [key for key in by_time if key in found.bounds_ns]
    typical = drawn[(len(drawn) - 1) // 2]
    note = (
        f"A lane for each thread, with its work and its waits. It opens on round {typical[1]}, "
        "which took the median time. Gaps are time between ops, opscope's own included."
    )
    if len(ranks) < len(every_rank):
        note += f" Only {len(ranks)} of {len(every_rank)} ranks are here."
    if any(found.round > last_round for found in profile.reader.passes):
        note += f" Rounds after {last_round:,} are left out; `opscope export` writes them all."

    start_ns, end_ns, lane, kind, label = found.stretches
    lanes = sorted(found.lanes)
    position = np.argsort([found.lanes[each] for each in lanes])
    is_used = np.bincount(kind, minlength=len(KINDS)) > 0
    kinds = [name for name, used in zip(KINDS, is_used, strict=True) if used]
    if "barrier" in kinds:
        note += " Waits at barriers in the middle of a thread's share are drawn at its end."
    return Timeline(
        title="Timeline",
        note=note,
        spans=Spans(start_ns, end_ns, position[lane], (np.cumsum(is_used) - 1)[kind], label),
        lanes=_lane_titles(lanes),
        kinds=[(name, _TONES.get(name)) for name in kinds],
        labels=list(found.labels),
        window_ns=found.bounds_ns[typical],
    )


def _last_round(main: Section, ranks: Sequence[int]) -> int:
    passes = main.ledger.reader.passes
    shares: Counter[int] = Counter()
    for found, calls in zip(passes, main.ledger.by_pass.column("calls", len(passes)), strict=True):
        shares[found.round] += int(calls) * max(found.facts.threads, 1) * (found.rank in ranks)
    rounds = sorted(shares)
    fit = np.searchsorted(np.cumsum([shares[n] for n in rounds]), _MOST_SHARES, "right")
    return rounds[max(int(fit) - 1, 0)]


def _lane_titles(lanes: Sequence[Lane]) -> list[str]:
    callers = Counter(rank for rank, _ in {lane[:2] for lane in lanes})
    return [
        f"rank {lane.rank}: " * (len(callers) > 1)
        + lane.name
        + f" of {lane.caller}" * (callers[lane.rank] > 1)
        for lane in lanes
    ]


def thread_bars(part: SectionSummary) -> Iterator[Chart]:
    rows = part.by_thread[:_MOST_BARS]
    if len(rows) < 2:
        return
    has_ranks = len(part.round_ns_by_rank) > 1
    threads = [f"rank {row.rank}: " * has_ranks + f"thread {row.thread}" for row in rows]
    times = {
        "work": [row.work_ns for row in rows],
        "serial": [row.serial_ns for row in rows],
        "wake-up": [row.wake_up_ns for row in rows],
        "barrier": [row.barrier_ns + row.inner_wait_ns for row in rows],
        "idle": [row.idle_ns for row in rows],
    }
    note = "Means per round, within ops. A thread is idle while an op runs without it."
    times = {name: times_ns for name, times_ns in times.items() if any(times_ns)}
    if len(times) == 1:  # A chart of one series has no legend.
        note += f" All of this time is {next(iter(times))}."
    if len(rows) < len(part.by_thread):
        note += f" Only {len(rows)} of {len(part.by_thread):,} threads are here."
    yield Chart(
        title=f"Work and waits by thread: {part.name}",
        note=note,
        x=Axis("time", "ns"),
        y=Axis("", "text"),
        series=[
            Series(name, times_ns, threads, "bars", tone=_TONES.get(name))
            for name, times_ns in times.items()
        ],
        is_stacked=True,
    )
