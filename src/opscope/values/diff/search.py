"""Goes through the runs round by round, and keeps the first fault."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from opscope.errors import InputError, closest
from opscope.messages import counted, gist
from opscope.ops.identity import path_name
from opscope.ops.selector import Selector
from opscope.store.run import RunFolder
from opscope.values.diff.blame import Blame
from opscope.values.diff.explaining.causes import Cause, Explanation
from opscope.values.diff.judge import Judge
from opscope.values.diff.llama_cpp import QuantisedWeights, has_llama_cpp, recorded_precisions
from opscope.values.diff.outcome import Module, Outcome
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

if TYPE_CHECKING:
    from opscope.values.diff.rerun.guide import Guide

# The share of the work that is done, and what is being done.
Progress = Callable[[float, str], None]


class Replay(Protocol):
    takes_all_rounds: bool

    def rerun(self, guide: "Guide", reference: Side, candidate: Side) -> None: ...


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
        self._reference, self._candidate = reference, candidate
        declared = request.declared.with_recorded(recorded_precisions(reference, candidate))
        declared.units = reference.units
        self._request, self._progress = replace(request, declared=declared), progress
        for side in (reference, candidate):
            if not side.readers:
                reasons = "".join(f" ({text})" for text in side.store.notices()[:1])
                raise InputError(f"{side.store.folder}: holds no tensors{reasons}; record it again")
        for selector in request.declared.selectors:
            if not any(selector.matches_place(unit, None) for unit in reference.units.values()):
                raise unmatched_selector("precision", selector, reference.units)
        paths = Paths(request.names, reference.units, candidate.units)
        declared.note_hidden(reference.units.values(), str)
        declared.note_hidden(candidate.units.values(), paths.in_reference)
        self._matcher = Matcher(reference, candidate, paths)
        self._scope = Scope(request.only, request.ignore, reference.units)
        self._schedule = Schedule(reference, candidate, self._notice)
        self._tally = Tally()
        self._notices: dict[str, None] = {}
        self._done = 0.0
        self._rerun: str | None = None
        self._misfit: str | None = None
        self._has_own_result = self._has_values = False
        self._blame = Blame(self._scope)
        quantised = QuantisedWeights(reference, candidate)
        self._judges = {rank: Judge(declared, quantised) for rank in reference.readers}
        self._total_rows = sum(reader.row_counts.total() for reader in reference.readers.values())
        self._skimmer: Skimmer | None = None
        self._offered: tuple[RawRound, RawRound] | None = None
        is_ours = reference.format is candidate.format is None
        if is_ours and not (request.replay or request.only or request.ignore):
            self._schedule.skim = self._skim

    def run(self) -> Outcome:
        for episode in self._episodes():
            self._settle(episode)
            for match in episode:
                self._conclude(match)
        self._scope.require_matches()
        if not self._has_own_result and self._blame.fault_at is None:
            raise self._nothing_matched()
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
            and not (match.aligns_tokens or self._has_values or self._blame.fault_at)
            and not (self._tally.harmless_changes or any(row.name for row in match.reference_only))
            and all(pair.error is not None for pair in match.pairs if not pair.is_inner)
            and bool(match.pairs)
        )

    def _episodes(self) -> Iterator[list[Match]]:
        """Group the rounds that a model must rerun together: a prompt and its decoding steps."""
        replay, episode = self._request.replay, list[Match]()
        for match in self._matches():
            continues = replay is not None and (
                replay.takes_all_rounds or match.reference.is_decode
            )
            if episode and not (continues and episode[0].reference.rank == match.reference.rank):
                yield episode
                episode = []
            episode.append(match)
            if replay is None:
                yield episode
                episode = []
        if episode:
            yield episode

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
            self._notice(f"{text}, through sampling or a near tie; later steps were not compared")
        return True

    def _settle(self, episode: list[Match]) -> None:
        """Find the own errors, if that can be done and can still change the answer."""
        pairs = [pair for match in episode for pair in match.pairs if not pair.is_inner]
        if not any(pair.error for pair in pairs):
            return
        if self._schedule.last_round < episode[0].candidates[0].number:
            return
        replay, kind = self._request.replay, "model"
        has_values = any(p.candidate.payload is not None and p.candidate.is_float for p in pairs)
        # llama.cpp's statistics come with its tokens and its formats, which is enough to go on.
        by_totals = not has_values and replay is not None and has_llama_cpp(self._candidate)
        if not has_values and not by_totals:
            if replay is not None:
                self._notice("the candidate holds no values, so there was nothing to rerun on")
            return
        self._has_values |= has_values
        if replay is None:
            rows = episode[0].reference.tensors
            if not any(
                row.payload is not None and (row.op.type or "").startswith("aten.") for row in rows
            ):
                return
            from opscope.values.diff.rerun.kernel_replay import KernelReplay

            replay, kind = KernelReplay(), "kernels"

        from opscope.values.diff.rerun.guide import Guide

        guide = Guide(episode, self._candidate, self._request.declared)

        def rerun(guide: Guide) -> None:
            self._progress(
                self._done, "Rerunning" if guide.sample is None else "Rerunning with noise"
            )
            replay.rerun(guide, self._reference, self._candidate)

        try:
            (guide.settle_totals if by_totals else guide.settle)(rerun)
        except InputError:
            raise
        except Exception as error:  # It is the user's code, on values that a fault has made.
            self._notice(f"the reference could not be rerun: {gist(error)}")
        if by_totals and not any(pair.status == "fault" for pair in pairs):
            self._notice(
                "the candidate holds no values, so a fault that is smaller than all the rounding "
                "before it can hide; record it with --task tensor to judge each op alone"
            )
        if any(pair.own_error is not None and pair.reference.name is None for pair in pairs):
            self._rerun = kind

    def _conclude(self, match: Match) -> None:
        pairs = self._scope.chosen(pair for pair in match.pairs if pair.error is not None)
        judged = [pair for pair in pairs if not pair.is_inner]
        self._has_own_result |= any(pair.reference.role == "output" for pair in judged)
        self._blame.weigh(match, judged)
        self._note_what_was_not_judged(match, pairs)
        self._tally.add(match, pairs)
        if self._blame.fault_at is not None:
            self._schedule.last_round = self._blame.fault_at.round
        if self._offered is not None and self._is_a_pattern(match):
            self._skimmer = Skimmer(match, *self._offered, self._blame.suspicion)
        if not match.aligns_tokens:  # Otherwise, a round may be met again.
            for round in (match.reference, *match.candidates):
                round.release()

    def _note_what_was_not_judged(self, match: Match, chosen: list[Pair]) -> None:
        if len(chosen) < len(match.pairs) and (self._request.only or self._request.ignore):
            wanted = set(chosen)
            faults = (p for p in match.pairs if p.status == "fault" and p not in wanted)
            for pair in itertools.islice(faults, 1):
                name = path_name((pair.maker or pair.reference.op).path)
                self._notice(f"{name} would be at fault, but only or ignore leaves it out")
        # Whoever saved a tensor by name meant it to be compared.
        for pair in match.misfits[:1] if not match.aligns_tokens else ():
            if not (pair.reference.op.type and pair.candidate.op.type):
                ours, theirs = list(pair.shape), list(pair.candidate.shape or ())
                name = path_name(pair.reference.op.path)
                self._misfit = self._misfit or f"{name} is {theirs} in the candidate, not {ours}"

    def _outcome(self) -> Outcome:
        tally, verdict, finding = self._tally, self._blame.verdict, self._blame.finding
        for change, place in () if finding else tally.harmless_changes.items():
            self._notice(f"in {place}, {change}; on this input that is no more than rounding")
        if tally.has_lower_bounds and verdict in ("identical", "rounding"):
            self._notice(
                "some tensors were compared by their min, max, mean and norm alone, which cannot "
                "see values in the wrong place"
            )
        for side in (self._reference, self._candidate):
            for text in side.store.notices():
                self._notice(f"{side.role}: {text}")
            if side.lost:
                count = counted(len(side.lost), "tensor")
                self._notice(f"{side.role}: {count} went by statistics, as {side.lost[0]}")
            if not side.store.is_whole():
                self._notice(f"the {side.role} is not whole; what could be read of it was compared")
        declared, units = self._request.declared, map(self._reference.units.get, tally.paths)
        outcome = Outcome(
            verdict=verdict,
            finding=finding and tally.named(finding),
            rerun=self._rerun,
            precision=declared.with_all_hidden(declared.with_all_recorded(tally.precision)).name,
            candidate_has_values=self._has_values,
            compared=tally.compared,
            differing=tally.differing,
            output_error=max(tally.output_errors.values(), default=None),
            output_errors=tally.output_errors,
            rows=tally.rows(),
            modules=[Module(unit.path, unit.type_name, unit.level) for unit in units if unit],
            unmatched=tally.unmatched(),
            notices=list(self._notices),
            unsettled_round=self._blame.unsettled_round,
        )
        if self._misfit:
            outcome = outcome.in_doubt(f"{self._misfit}; save it in the same layout")
        for path in _ran_uncompiled(self._candidate, tally.candidate_paths):
            subject = f'"{path_name(path)}"' if path else "the model"
            outcome = outcome.in_doubt(
                f"{subject} is compiled in the candidate, but ran uncompiled while it was "
                "observed, so the compiled code was not compared"
            )
        return outcome

    def _nothing_matched(self) -> InputError:
        unmatched = self._tally.unmatched()
        example = next(iter(unmatched["candidate"]), None)
        why = self._misfit or next(iter(self._notices), "one side may have no statistics")
        if self._request.only or self._request.ignore:
            return InputError(
                "only and ignore leave no output to judge. A kernel is judged with its module, "
                'and "in:NAME" selects a module with all that is in it'
            )
        if example is not None and " " not in example and not self._misfit:
            nearest = closest(example, map(path_name, self._reference.units))
            why = (
                f'the candidate has "{example}", and the closest in the reference is "{nearest}"; '
                "pair them with a name map (--names REFERENCE=CANDIDATE, or names={...})"
            )
        return InputError(f"no op's output has a counterpart in the other run: {why}")

    def _advance(self, share: float, part_of_it: float) -> None:
        self._done += share * part_of_it
        self._progress(self._done, "Comparing")

    def _notice(self, text: str) -> None:
        self._notices[text] = None


def _ran_uncompiled(side: Side, recorded: set[str]) -> Iterator[str]:
    """Compiled code hides its submodules, but for the few that it was told to leave alone."""
    for path in (path for path, unit in side.units.items() if unit.compiled):
        inside = [
            p for p, u in side.units.items() if u.parent and side.units[path] in u.parent.lineage()
        ]
        if 2 * len(recorded.intersection(inside)) > len(inside):
            yield path


def _holds_tokens(pair: Pair) -> bool:
    row = pair.reference
    return row.role == "input" and (row.index == 0 or (row.argument or "").endswith("input_ids"))
