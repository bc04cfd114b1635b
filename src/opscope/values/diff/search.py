"""Goes through the runs round by round, and keeps the first fault."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from opscope.errors import InputError, closest
from opscope.messages import counted
from opscope.ops.identity import path_name
from opscope.ops.selector import Selector
from opscope.store.run import RunFolder
from opscope.values.diff.causes import Cause, Explanation, explain
from opscope.values.diff.judge import Judge, beyond_amplification, working_precision
from opscope.values.diff.matching import Matcher
from opscope.values.diff.outcome import Finding, Outcome, Verdict
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.paths import Paths
from opscope.values.diff.precision import Declared
from opscope.values.diff.rows import StoredOp
from opscope.values.diff.schedule import Schedule
from opscope.values.diff.scope import Scope, unmatched_selector
from opscope.values.diff.side import Side
from opscope.values.diff.tally import Score, Tally, finding_of, score

if TYPE_CHECKING:
    from opscope.values.diff.guide import Guide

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
        self._request, self._progress = request, progress
        for side in (reference, candidate):
            if not side.readers:
                reasons = "".join(f" ({text})" for text in side.store.notices()[:1])
                raise InputError(f"{side.store.folder}: holds no tensors{reasons}; record it again")
        for selector in request.declared.selectors:
            if not any(selector.matches_place(unit, None) for unit in reference.units.values()):
                raise unmatched_selector("precision", selector, reference.units)
        paths = Paths(request.names, reference.units, candidate.units)
        self._matcher = Matcher(reference, candidate, paths)
        self._scope = Scope(request.only, request.ignore, reference.units)
        self._tally = Tally()
        self._notices: dict[str, None] = {}
        self._done = 0.0
        self._rerun: str | None = None
        self._is_rounded = self._has_own_result = self._has_values = False
        # The first of each, with its round and position; and the open pair that grew the most.
        self._fault: tuple[tuple[int, int, float], Finding, Verdict] | None = None
        self._suspect: tuple[Score, Finding] | None = None
        self._unsettled_round: int | None = None

    def run(self) -> Outcome:
        for episode in self._episodes():
            self._settle(episode)
            for match in episode:
                self._conclude(match)
        self._scope.require_matches()
        if not self._has_own_result and self._fault is None:
            raise self._nothing_matched()
        return self._outcome()

    def _matches(self) -> Iterator[Match]:
        readers = self._reference.readers
        total = sum(reader.row_counts.total() for reader in readers.values())
        judges = {rank: Judge(self._request.declared, self._reference.units) for rank in readers}
        has_parted = False
        for round, steps in Schedule(self._reference, self._candidate, self._notice):
            has_parted &= round.is_decode
            share = readers[round.rank].row_counts[round.number] / total
            start = self._done
            if not has_parted:
                match = self._matcher.match(
                    round, steps, lambda part, s=share: self._advance(part * s)
                )  # type: ignore[misc]
                judge = judges[round.rank]
                was_identical = not judge.carried
                judge.judge(match)
                has_parted = self._tokens_part(match, was_identical)
                if not has_parted:
                    yield match
            self._advance(start + share - self._done)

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
            self._accuse(match, pair, explanation)
        else:
            self._notice(f"{text}, through sampling or a near tie; later steps were not compared")
        return True

    def _settle(self, episode: list[Match]) -> None:
        """Find the own errors, if that can be done and can still change the answer."""
        pairs = [pair for match in episode for pair in match.pairs if not pair.is_inner]
        if not any(pair.error for pair in pairs):
            return
        if self._fault and self._fault[0][0] < episode[0].candidates[0].number:
            return
        replay, kind = self._request.replay, "model"
        if not any(pair.candidate.payload is not None for pair in pairs):
            if replay is not None:
                self._notice("the candidate holds no values, so there was nothing to rerun on")
            return
        self._has_values = True
        if replay is None:
            rows = episode[0].reference.tensors
            if not any(
                row.payload is not None and (row.op.type or "").startswith("aten.") for row in rows
            ):
                return
            from opscope.values.diff.kernel_replay import KernelReplay

            replay, kind = KernelReplay(), "kernels"

        from opscope.values.diff.guide import Guide

        guide = Guide(episode, self._candidate, self._request.declared, self._reference.units)
        self._progress(self._done, "Rerunning")
        try:
            guide.settle(
                lambda guide: replay.rerun(guide, self._reference, self._candidate),
                lambda: self._progress(self._done, "Rerunning with noise"),
            )
        except InputError:
            raise
        except Exception as error:  # It is the user's code, on values that a fault has made.
            self._notice(f"the reference could not be rerun to its end: {_gist(error)}")
        if any(pair.own_error is not None and pair.reference.name is None for pair in pairs):
            self._rerun = kind

    def _conclude(self, match: Match) -> None:
        pairs = self._scope.chosen(pair for pair in match.pairs if pair.error is not None)
        if match.has_shifted_positions:
            self._check_shift(match, pairs)
        judged = [pair for pair in pairs if not pair.is_inner]
        self._tally.add(match, pairs)
        self._has_own_result |= any(pair.reference.role == "output" for pair in judged)
        self._is_rounded |= any(pair.error for pair in judged)

        faults = [pair for pair in judged if pair.status == "fault"] + self._broken_shapes(match)
        if faults:
            first = min(faults, key=_moment)
            if self._fault is None or _moment(first) < self._fault[0]:
                self._accuse(match, first, explain(match, first))
        elif self._fault is None:
            self._check_errors(match)
        if unsettled := [pair for pair in judged if pair.status == "open"]:
            likeliest = max(unsettled, key=score)
            if self._suspect is None or score(likeliest) > self._suspect[0]:
                finding = finding_of(match, likeliest, explain(match, likeliest))
                self._suspect = score(likeliest), finding
                self._unsettled_round = max(match.reference.number, finding.round)

    def _accuse(self, match: Match, pair: Pair, explanation: Explanation) -> None:
        if self._fault is None or _moment(pair) < self._fault[0]:
            verdict: Verdict = "differs" if explanation.is_meaningless else "fault"
            self._fault = _moment(pair), finding_of(match, pair, explanation), verdict

    def _broken_shapes(self, match: Match) -> list[Pair]:
        """Layouts may differ inside a model, as long as its own inputs and outputs agree."""
        misfits = self._scope.chosen(
            pair for pair in match.misfits if pair.reference.is_float == pair.candidate.is_float
        )
        outer = [p for p in misfits if p.reference.op.parent is None and p.reference.name is None]
        if match.aligns_tokens or len(match.candidates) > 1:
            return []
        return misfits if any(pair.reference.index == 0 for pair in outer) else []

    def _check_errors(self, match: Match) -> None:
        for round, counterparts in zip(match.candidates, match.counterparts, strict=True):
            if not any(op.error for op in round.outermost()):
                continue
            # The last to start is the innermost.
            raised = [op for op in round.ops if op.error]
            modules = {theirs: ours for ours, theirs in counterparts.items() if not ours.is_inner}
            theirs = next((op for op in reversed(raised) if op in modules), None)
            ours = theirs and modules[theirs]
            if (
                ours is None
                or theirs is None
                or ours.error
                or not (ours.tensors and theirs.tensors)
            ):
                continue
            kernel: StoredOp | None = raised[-1] if raised[-1].kernel else None
            cause = Cause("error", f"it raised {raised[-1].error}")
            explanation = Explanation(ours, kernel, raised[-1].source, [cause])
            self._accuse(match, Pair(ours.tensors[0], theirs.tensors[0], ours), explanation)

    def _check_shift(self, match: Match, pairs: list[Pair]) -> None:
        """The shift was let pass on trust, so the model's output has to bear that out."""
        limit = beyond_amplification(working_precision(match).roundoff)
        for pair in pairs:
            is_result = pair.reference.op.parent is None and pair.reference.role == "output"
            if is_result and not pair.is_inner and (pair.error or 0) > limit:
                pair.status, pair.is_shifted = "open", True

    def _outcome(self) -> Outcome:
        tally = self._tally
        verdict: Verdict = "rounding" if self._is_rounded else "identical"
        finding = None
        if self._fault is not None:
            _, finding, verdict = self._fault
        elif self._suspect is not None:
            verdict, finding = "differs", self._suspect[1]
        else:
            for change, place in tally.harmless_changes.items():
                self._notice(f"in {place}, {change}; on this input that is no more than rounding")
        for path in _ran_uncompiled(self._candidate, tally.candidate_paths):
            self._notice(
                f'"{path_name(path)}" is compiled in the candidate, but ran uncompiled while it was '
                "observed, so the compiled code was not compared"
            )
            verdict = "fault" if verdict == "fault" else "differs"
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
        return Outcome(
            verdict=verdict,
            finding=finding and tally.named(finding),
            rerun=self._rerun,
            candidate_has_values=self._has_values,
            compared=tally.compared,
            differing=tally.differing,
            output_error=tally.output_error,
            rows=tally.rows(),
            unmatched=tally.unmatched(),
            notices=list(self._notices),
            unsettled_round=self._unsettled_round if self._fault is None else None,
        )

    def _nothing_matched(self) -> InputError:
        unmatched = self._tally.unmatched()
        example = next(iter(unmatched["candidate"]), None)
        why = next(iter(self._notices), "their shapes differ, or one side has no statistics")
        if example is not None and " " not in example:
            nearest = closest(example, map(path_name, self._reference.units))
            why = (
                f'the candidate has "{example}", and the closest in the reference is "{nearest}"; '
                "pair them with a name map (--names REFERENCE=CANDIDATE, or names={...})"
            )
        return InputError(f"no op's output has a counterpart in the other run: {why}")

    def _advance(self, share: float) -> None:
        self._done += share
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


def _moment(pair: Pair) -> tuple[int, int, float]:
    """Across ranks, the one that is first to go wrong is at fault; the others are sent its error."""
    return pair.candidate.op.round, pair.reference.position, -(pair.error or math.inf)


def _holds_tokens(pair: Pair) -> bool:
    row = pair.reference
    return row.role == "input" and (row.index == 0 or (row.argument or "").endswith("input_ids"))


def _gist(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
