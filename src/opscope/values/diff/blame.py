"""Keeps the first fault of all the rounds or, failing that, the likeliest suspect."""

import math
from typing import NamedTuple

from opscope.values.diff.explaining.absences import absences, broken_shapes
from opscope.values.diff.explaining.causes import Cause, Explanation, explain
from opscope.values.diff.outcome import Finding, Verdict
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.scope import Scope
from opscope.values.diff.tally import Score, finding_of, score


class _Moment(NamedTuple):
    """Of several ranks, the first to go wrong is at fault; the others are sent its error."""

    round: int
    position: int
    smallness: float

    @classmethod
    def of(cls, pair: Pair) -> "_Moment":
        return cls(pair.candidate.op.round, pair.reference.position, -(pair.error or math.inf))


class Blame:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.verdict: Verdict = "identical"
        self.finding: Finding | None = None
        self.fault_at: _Moment | None = None
        # Where a new recording must reach, to settle a suspect.
        self.unsettled_round: int | None = None
        self._suspicion: Score = (0, 0.0)

    @property
    def suspicion(self) -> float | None:
        """The growth that a new suspect must pass, or None while there is no difference at all."""
        return None if self.verdict == "identical" else self._suspicion[1]

    def weigh(self, match: Match, judged: list[Pair]) -> None:
        if self.verdict == "identical" and any(pair.error for pair in judged):
            self.verdict = "rounding"

        faults = [pair for pair in judged if pair.status == "fault"] + self._scope.chosen(
            broken_shapes(match)
        )
        if faults:
            self.accuse(match, min(faults, key=_Moment.of))
        elif self.fault_at is None:
            self._check_exceptions(match)
        for pair, cause in absences(match):
            if pair.maker and self._scope.chosen([pair]):
                self.accuse(
                    match, pair, Explanation(pair.maker, None, pair.candidate.op.source, [cause])
                )

        likeliest = max((pair for pair in judged if pair.status == "open"), key=score, default=None)
        if likeliest and self.fault_at is None and score(likeliest) > self._suspicion:
            self.verdict, self._suspicion = "differs", score(likeliest)
            self.finding = finding_of(match, likeliest, explain(match, likeliest))
            self.unsettled_round = max(match.reference.number, self.finding.round)

    def accuse(self, match: Match, pair: Pair, explanation: Explanation | None = None) -> None:
        if self.fault_at is None or _Moment.of(pair) < self.fault_at:
            explanation = explanation or explain(match, pair)
            self.verdict = "differs" if explanation.is_meaningless else "fault"
            self.finding = finding_of(match, pair, explanation)
            self.fault_at, self.unsettled_round = _Moment.of(pair), None

    def _check_exceptions(self, match: Match) -> None:
        for round, counterparts in zip(match.candidates, match.counterparts, strict=True):
            if not any(op.error for op in round.outermost()):
                continue
            raised = [op for op in reversed(round.ops) if op.error]  # the innermost first
            modules = {theirs: ours for ours, theirs in counterparts.items() if not ours.is_inner}
            for theirs in [op for op in raised if op in modules and op.tensors][:1]:
                ours, origin = modules[theirs], raised[0]
                if ours.tensors and not ours.error:
                    causes = [Cause("error", f"it raised {origin.error}")]
                    explanation = Explanation(ours, origin, origin.source, causes)
                    self.accuse(match, Pair(ours.tensors[0], theirs.tensors[0], ours), explanation)
