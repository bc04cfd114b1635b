"""What got faster or slower between two profiles, beyond what their rounds vary by."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from opscope.errors import InputError
from opscope.store.run import RunFolder
from opscope.timing.choice import Wanted
from opscope.timing.columns import Numbers
from opscope.timing.sections import GROUPINGS, Profile, Section
from opscope.timing.spread import Spread, spread_of

Verdict = Literal["faster", "slower", "added", "removed", "same", "unknown"]

MIN_ROUNDS = 3
# Two runs of one program differ by about this much, however steady the rounds within each.
_MIN_CHANGE = 0.05
# Among thousands of ops, some tiny ones always pass any test; they explain nothing.
_MIN_SHARE_OF_ROUND = 0.002
# The standard error of a median, in halves of the distance between the quartiles, for one round.
_MEDIAN_ERROR = 1.86


@dataclass(frozen=True)
class Change:
    """Medians per round, each with half the distance between its quartiles."""

    name: str
    verdict: Verdict
    reference_ns: float
    reference_spread_ns: float
    candidate_ns: float
    candidate_spread_ns: float
    change_ns: float
    ratio: float | None

    @property
    def is_change(self) -> bool:
        return self.verdict not in ("same", "unknown")


@dataclass(frozen=True)
class SectionChanges:
    name: str
    reference_rounds: int
    candidate_rounds: int
    is_warm_up: bool
    total: Change
    between_ops: Change | None  # unknown where only some ops were chosen
    by: dict[str, list[Change]]  # the changes first, largest first


@dataclass(frozen=True)
class Changes:
    reference: Path
    candidate: Path
    notices: list[str]
    sections: list[SectionChanges]


def changes_between(reference: RunFolder, candidate: RunFolder, wanted: Wanted) -> Changes:
    old, new = (Profile(store, wanted, must_match=False) for store in (reference, candidate))
    # An op that only one of the runs has is a fair thing to ask for.
    for selector, problem in new.reader.choice.unmatched().items():
        if selector in old.reader.choice.unmatched():
            raise InputError(problem)
    pairs = [(found, s) for s in new.sections if (found := old.section_like(s))]
    for profile in (old, new):
        if not profile.sections and not profile.store.is_whole():
            reasons = profile.store.notices() or ["record it again"]
            raise InputError(f"{profile.store.folder}: no op can be read; {reasons[0]}")
    if not pairs:
        held = (" and ".join(s.name for s in p.sections) or "no ops" for p in (old, new))
        raise InputError(
            f"{reference.folder} has {next(held)}, and {candidate.folder} has {next(held)}; "
            "give two profiles of the same work"
        )
    notices = [*_alone(old, new), *_alone(new, old), *_unlike(old, new, pairs)]
    sections = [_section_changes(*pair, wanted.is_partial) for pair in pairs]
    return Changes(reference.folder, candidate.folder, notices, sections)


def _section_changes(old: Section, new: Section, is_partial: bool) -> SectionChanges:
    totals = (s.per_round("ops") if is_partial else s.round_ns() for s in (old, new))
    before, after = (spread_of(times[None]) for times in totals)
    floor_ns = _MIN_SHARE_OF_ROUND * max(before.typical[0], after.typical[0])
    by: dict[str, list[Change]] = {}
    for grouping in GROUPINGS:
        groups = old.grouped(grouping), new.grouped(grouping)
        names = list(dict.fromkeys([*groups[1].names, *groups[0].names]))
        first, second = (spread_of(_aligned(g.names, g.samples, names)) for g in groups)
        found = _judged(names, first, second, floor_ns)
        by[grouping] = sorted(found, key=lambda c: (not c.is_change, -abs(c.change_ns)))
    between_ops = None
    if not (is_partial or any(s.ledger.reader.rounds.is_partial for s in (old, new))):
        rest = (spread_of((s.round_ns() - s.per_round("ops"))[None]) for s in (old, new))
        (between_ops,) = _judged(["between ops"], next(rest), next(rest), floor_ns)
    return SectionChanges(
        name=new.name,
        reference_rounds=before.rounds,
        candidate_rounds=after.rounds,
        is_warm_up=old.part.is_warm_up or new.part.is_warm_up,
        total=_judged([new.name], before, after, floor_ns)[0],
        between_ops=between_ops,
        by=by,
    )


def _aligned(own_names: list[str], samples: Numbers, names: list[str]) -> Numbers:
    positions = {name: n for n, name in enumerate(own_names)}
    return np.pad(samples, [(0, 1), (0, 0)])[[positions.get(name, -1) for name in names]]


def _judged(names: list[str], old: Spread, new: Spread, floor_ns: float) -> list[Change]:
    change = new.typical - old.typical
    rounds = min(old.rounds, new.rounds)
    # Noise multiplies a time, so it is judged on logarithms.
    step = np.abs(np.log(np.maximum(new.typical, 1) / np.maximum(old.typical, 1)))
    error = _MEDIAN_ERROR * np.sqrt(old.log_spread**2 / old.rounds + new.log_spread**2 / new.rounds)
    # A few rounds say little about their own spread, so they must clear more standard errors.
    noise = np.maximum(old.log_spread + new.log_spread, error * (3 + 12 / max(rounds - 1, 1)))
    matters = np.abs(change) > floor_ns
    is_clear = matters & (step > np.maximum(noise, _MIN_CHANGE))
    verdicts = np.select(
        [
            matters & (old.typical == 0),
            matters & (new.typical == 0),
            np.full(len(names), rounds < MIN_ROUNDS),
            is_clear & (change > 0),
            is_clear,
        ],
        ["added", "removed", "unknown", "slower", "faster"],
        "same",
    )
    columns = (verdicts, old.typical, old.spread, new.typical, new.spread)
    return [
        Change(name, verdict, a, a_spread, b, b_spread, b - a, b / a if a else None)
        for name, verdict, a, a_spread, b, b_spread in zip(
            names, *(column.tolist() for column in columns), strict=True
        )
    ]


def _alone(profile: Profile, other: Profile) -> list[str]:
    folder, rounds = profile.store.folder, profile.reader.rounds
    alone = [section.name for section in profile.sections if not other.section_like(section)]
    notices = [f"only {folder} has {name}, which was not compared" for name in alone]
    if rounds.dropped_events:
        notices.append(
            f"the run {folder} dropped {rounds.dropped_events:,} events, so its times are low"
        )
    if not profile.store.is_whole():
        notices.append(f"the run {folder} is unfinished or damaged; what is left was compared")
    return notices


def _unlike(old: Profile, new: Profile, pairs: list[tuple[Section, Section]]) -> list[str]:
    """Name what differs between the runs' conditions, and so may be the whole cause."""
    cpus = (profile.store.manifest.get("hardware", {}).get("cpu") for profile in (old, new))
    conditions: dict[str, tuple[object, ...]] = {
        "the runtime": (old.reader.rounds.runtime, new.reader.rounds.runtime),
        "the CPU": tuple(cpus),
        "what was recorded": tuple(
            f"only {p.reader.rounds.only}" if p.reader.rounds.only else "every op"
            for p in (old, new)
        ),
        "the number of ranks": (len(old.store.ranks()), len(new.store.ranks())),
    }
    for first, second in pairs:
        conditions[f"the thread count of {second.name}"] = first.threads, second.threads
        conditions[f"the token count of {second.name}"] = round(first.tokens), round(second.tokens)
    return [
        f"{what} was {a}, and is {b}" for what, (a, b) in conditions.items() if a and b and a != b
    ]
