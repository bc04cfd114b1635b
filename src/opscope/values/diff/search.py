"""Goes through the runs round by round, and keeps the first fault."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from opscope.errors import InputError
from opscope.ops.selector import Selector
from opscope.store.run import RunFolder
from opscope.values.diff.blame import Blame
from opscope.values.diff.caveats import Caveats
from opscope.values.diff.explaining.causes import Cause, Explanation
from opscope.values.diff.judge import Judge
from opscope.values.diff.llama_cpp import QuantisedWeights, recorded_precisions
from opscope.values.diff.outcome import Module, Outcome
from opscope.values.diff.own_errors import OwnErrors, Replay
from opscope.values.diff.pairing.matching import Matcher
from opscope.values.diff.pairing.paths import Paths
from opscope.values.diff.pairing.schedule import Schedule
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import Declared
from opscope.values.diff.reader import RawRound
from opscope.values.diff.rows import StoredRound
from opscope.values.diff.scope import Scope, unmatched_selector
from opscope.values.diff.side import Side
from opscope.values.diff.skimming import Skimmer
from opscope.values.diff.tally import MAX_ROWS, Tally

# The share of the work that is done, and what is being done.
Progress = Callable[[float, str], None]


@dataclass(frozen=True)
class Request:
    names: Mapping[str, str] = field(default_factory=dict)
    declared: Declared = field(default_factory=lambda: Declared(None))
    only: Sequence[Selector] = ()
    ignore: Sequence[Selector] = ()
    replay: Replay | None = None


def find_fault(
    reference: RunFolder, candidate: RunFolder, request: Request, progress: Progress
) -> Outcome:
    return _Search(
        Side(reference, "reference"), Side(candidate, "candidate"), request, progress
    ).run()


class _Search:
    def __init__(
        self, reference: Side, candidate: Side, request: Request, progress: Progress
    ) -> None:
        sides = reference, candidate
        _check(sides, request.declared)
        declared = request.declared.with_recorded(recorded_precisions(*sides))
        declared.units = reference.units
        paths = Paths(request.names, reference.units, candidate.units)
        declared.note_hidden(reference.units.values(), str)
        declared.note_hidden(candidate.units.values(), paths.in_reference)
        is_filtered = bool(request.only or request.ignore)
        self._reference, self._declared, self._progress = reference, declared, progress
        self._caveats = Caveats(sides, is_filtered)
        self._own_errors = OwnErrors(sides, declared, request.replay, self._caveats.notice)
        self._matcher = Matcher(reference, candidate, paths)
        self._scope = Scope(request.only, request.ignore, reference.units)
        self._schedule = Schedule(reference, candidate, self._caveats.notice)
        self._tally = Tally()
        self._done = 0.0
        self._has_own_result = False
        self._blame = Blame(self._scope)
        quantised = QuantisedWeights(reference, candidate)
        self._judges = {rank: Judge(declared, quantised) for rank in reference.readers}
        self._total_rows = sum(reader.row_counts.total() for reader in reference.readers.values())
        self._skimmer: Skimmer | None = None
        self._offered: tuple[RawRound, RawRound] | None = None
        is_ours = reference.format is candidate.format is None
        if is_ours and not (request.replay or is_filtered):
            self._schedule.skim = self._skim

    def run(self) -> Outcome:
        for episode in self._own_errors.episodes(self._matches()):
            if episode[0].candidates[0].number <= self._schedule.last_round:
                self._own_errors.find(episode, partial(self._progress, self._done))
            for match in episode:
                self._conclude(match)
        self._scope.require_matches()
        if not self._has_own_result and self._blame.fault_at is None:
            raise self._caveats.why_nothing_matched(self._tally)
        return self._outcome()

    def _matches(self) -> Iterator[Match]:
        has_parted = False
        for round, steps in self._schedule:
            has_parted &= round.is_decode
            share = self._share_of(round)
            start = self._done
            if not has_parted:
                match = self._matcher.match(round, steps, partial(self._advance, share))
                judge = self._judges[round.rank]
                was_identical = not judge.carried
                if self._skimmer is not None:
                    judge.met_before, self._skimmer = self._skimmer.checksums(), None
                judge.judge(match)
                has_parted = self._tokens_part(match, was_identical)
                if not has_parted:
                    yield match
            self._advance(start + share - self._done, 1)

    def _share_of(self, round: StoredRound | RawRound) -> float:
        return self._reference.readers[round.rank].row_counts[round.number] / self._total_rows

    def _skim(self, ours: RawRound, theirs: RawRound) -> bool:
        is_same_rank = self._offered is not None and self._offered[0].rank == ours.rank
        skimmed = self._skimmer.skim(ours, theirs) if self._skimmer and is_same_rank else None
        self._offered = ours, theirs
        if skimmed is not None:
            self._tally.count(theirs.number, *skimmed)
            self._advance(self._share_of(ours), 1)
        return skimmed is not None

    def _is_a_pattern(self, match: Match) -> bool:
        """Rounds are skimmed once the table is full, if nothing in them needs a closer look."""
        return (
            self._tally.compared >= MAX_ROWS
            and len(match.candidates) == 1
            and not (match.aligns_tokens or self._blame.fault_at)
            and not self._own_errors.candidate_has_values
            and not (self._tally.harmless_changes or any(row.name for row in match.reference_only))
            and all(pair.error is not None for pair in match.pairs if not pair.is_inner)
            and bool(match.pairs)
        )

    def _tokens_part(self, match: Match, was_identical: bool) -> bool:
        """Once two generations have chosen different tokens, there is nothing left to compare."""
        if not all(round.is_decode for round in (match.reference, *match.candidates)):
            return False
        given = (pair for pair in match.pairs if pair.maker is None and not pair.reference.is_float)
        pair = next((p for p in given if p.error and _holds_tokens(p)), None)
        if pair is None:
            return False
        text = f"the runs chose different tokens before round {match.reference.number}"
        if was_identical:
            text = (
                f"sampling: {text}, from identical logits; give both one seed, or decode greedily"
            )
            explanation = Explanation(pair.reference.op, None, None, [Cause("random", text)], True)
            self._blame.accuse(match, pair, explanation)
        else:
            text += ", through sampling or a near tie; later steps were not compared"
            self._caveats.notice(text)
        return True

    def _conclude(self, match: Match) -> None:
        pairs = self._scope.chosen(pair for pair in match.pairs if pair.error is not None)
        judged = [pair for pair in pairs if not pair.is_inner]
        self._has_own_result |= any(pair.reference.role == "output" for pair in judged)
        self._blame.weigh(match, judged)
        self._caveats.note_what_was_not_judged(match, pairs)
        self._tally.add(match, pairs)
        if self._blame.fault_at is not None:
            self._schedule.last_round = self._blame.fault_at.round
        if self._offered is not None and self._is_a_pattern(match):
            self._skimmer = Skimmer(match, *self._offered, self._blame.suspicion)
        if not match.aligns_tokens:  # Otherwise, a round may be met again.
            for round in (match.reference, *match.candidates):
                round.release()

    def _outcome(self) -> Outcome:
        tally, finding = self._tally, self._blame.finding
        declared, units = self._declared, map(self._reference.units.get, tally.paths)
        outcome = Outcome(
            verdict=self._blame.verdict,
            finding=finding and tally.named(finding),
            rerun=self._own_errors.rerun,
            precision=declared.with_all_hidden(declared.with_all_recorded(tally.precision)).name,
            candidate_has_values=self._own_errors.candidate_has_values,
            compared=tally.compared,
            differing=tally.differing,
            output_error=max(tally.output_errors.values(), default=None),
            output_errors=tally.output_errors,
            rows=tally.rows(),
            modules=[Module(unit.path, unit.type_name, unit.level) for unit in units if unit],
            unmatched=tally.unmatched(),
            notices=[],
            unsettled_round=self._blame.unsettled_round,
        )
        return self._caveats.added_to(outcome, tally)

    def _advance(self, share: float, part_of_it: float) -> None:
        self._done += share * part_of_it
        self._progress(self._done, "Comparing")


def _check(sides: tuple[Side, Side], declared: Declared) -> None:
    for side in sides:
        if not side.readers:
            reasons = "".join(f" ({text})" for text in side.store.notices()[:1])
            raise InputError(f"{side.store.folder}: holds no tensors{reasons}; record it again")
    units = sides[0].units
    for selector in declared.selectors:
        if not any(selector.matches_place(unit, None) for unit in units.values()):
            raise unmatched_selector("precision", selector, units)


def _holds_tokens(pair: Pair) -> bool:
    row = pair.reference
    return row.role == "input" and (row.index == 0 or (row.argument or "").endswith("input_ids"))
