"""Keeps what is worth keeping of each round, in memory that hardly grows with the runs."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from opscope.ops.identity import Namer, OpId, place_name
from opscope.values.diff.explaining.causes import Explanation
from opscope.values.diff.explaining.evidence import changed_scalars, counterpart_of_maker
from opscope.values.diff.judge import cancellation, growth, working_precision
from opscope.values.diff.outcome import Finding, Row
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import FLOAT64
from opscope.values.diff.rows import StoredOp, StoredTensor

MAX_ROWS = 10_000
_TIERS = {"fault": 5, "open": 4, "rounding": 3, "inherited": 2, "unjudged": 1, "same": 0}
Score = tuple[int, float]


def score(pair: Pair) -> Score:
    """Rank by what an op itself added, as far as that is known."""
    tier = _TIERS[pair.status]
    error = pair.error or 0.0
    if pair.status == "open":
        return tier, growth(pair)
    if pair.status == "fault" and pair.bound:
        return tier, (pair.own_error or error) / pair.bound
    return tier, (error if pair.own_error is None else pair.own_error) / cancellation(pair)


class Tally:
    def __init__(self) -> None:
        self.compared = self.differing = 0
        self.output_errors: dict[int, float] = {}
        self.paths: dict[str, None] = {}
        self.has_lower_bounds = False
        self.precision = FLOAT64
        self.candidate_paths: set[str] = set()
        self.harmless_changes: dict[str, str] = {}
        self._unmatched: dict[str, dict[str, None]] = {"reference": {}, "candidate": {}}
        self._rows: list[tuple[Score, Pair]] = []
        self._lowest_kept: Score = (-1, 0.0)
        self._extremes: set[OpId] = set()

    def add(self, match: Match, pairs: list[Pair]) -> None:
        """`pairs` are those of the match that were asked for, and could be measured."""
        self.compared += len(pairs)
        lowest_tier = self._lowest_kept[0]
        for pair in pairs:
            if pair.error:
                self.differing += 1
            elif pair.is_inner:
                pair.status = "same"
            if pair.around is None and pair.is_result and pair.reference.index == 0:
                self._note_output(pair.candidate.op.round, pair.error or 0.0)
            if pair.is_lower_bound:
                self.has_lower_bounds = True
            if _TIERS[pair.status] >= lowest_tier and (rank := score(pair)) > self._lowest_kept:
                self._rows.append((rank, pair))
        if len(self._rows) > 2 * MAX_ROWS:
            self._prune()
            self._lowest_kept = self._rows[-1][0]
        if match.is_repeat:
            return
        self.paths |= dict.fromkeys(op.path for op in match.reference.ops)
        self.precision = self.precision.join(working_precision(match))
        self._note_unmatched(match)
        for round in match.candidates:
            self._extremes.add(OpId("", None, "forward", min(round.number, 1), 0, round.rank))
            self.candidate_paths.update(op.path for op in round.ops)
            unusual = (op for op in round.ops if op.call == 1 or op.phase != "forward")
            self._extremes.update(
                OpId(o.path, o.kernel, o.phase, 0, min(o.call, 1)) for o in unusual
            )

    def count(self, round: int, compared: int, differing: int, output_error: float | None) -> None:
        """Take in a round that was skimmed, and so has no rows."""
        self.compared += compared
        self.differing += differing
        if output_error is not None:
            self._note_output(round, output_error)

    def _note_output(self, round: int, error: float) -> None:
        self.output_errors[round] = max(self.output_errors.get(round, 0.0), error)

    def _prune(self) -> None:
        self._rows.sort(key=itemgetter(0), reverse=True)
        del self._rows[MAX_ROWS:]

    def _note_unmatched(self, match: Match) -> None:
        ours = {op for counterparts in match.counterparts for op in counterparts}
        theirs = {op for counterparts in match.counterparts for op in counterparts.values()}
        unmeasured = [
            pair.reference for pair in match.pairs if pair.error is None and not pair.is_inner
        ]
        # Of several rounds of the candidate, only one has the last token's logits.
        paired = {pair.reference for pair in match.pairs}
        misfits = [pair.reference for pair in match.misfits if pair.reference not in paired]
        for side, rounds, matched, rows in (
            ("reference", [match.reference], ours, match.reference_only + misfits + unmeasured),
            ("candidate", match.candidates, theirs, match.candidate_only),
        ):
            places = {(o.path, o.kernel): None for r in rounds for o in r.ops if o not in matched}
            self._unmatched[side] |= dict.fromkeys(place_name(*place) for place in places)
            self._unmatched[side] |= dict.fromkeys(
                f"{place_name(row.op.path, row.op.kernel)} {row.label}" for row in rows
            )
        if len(self.harmless_changes) < 3:
            for op, other in match.counterparts[0].items() if match.counterparts else ():
                if op.kernel is None and op.arguments != other.arguments:
                    for change in changed_scalars(op, other):
                        if change.is_number:
                            self.harmless_changes.setdefault(str(change), place_name(op.path, None))

    def unmatched(self) -> dict[str, list[str]]:
        """Modules come first, then their tensors, and kernels last."""
        return {
            side: sorted(names, key=lambda name: ("/" in name, " " in name))
            for side, names in self._unmatched.items()
        }

    def rows(self) -> Sequence[Row]:
        self._prune()
        # With no cache, each step recomputes the earlier tokens, and meets their tensors again.
        worst: dict[StoredTensor, Pair] = {}
        for _, pair in self._rows:
            worst.setdefault(pair.candidate, pair)
        return _Rows(list(worst.values()), Namer(self._extremes))

    def named(self, finding: Finding) -> Finding:
        moment = finding.round, finding.call, finding.rank
        op = OpId(finding.path, finding.name or None, finding.phase, *moment)  # type: ignore[arg-type]
        return replace(finding, name=Namer(self._extremes).name(op))


class _Rows(Sequence[Row]):
    """Makes a row when it is asked for, since most callers want only the first few."""

    def __init__(self, pairs: list[Pair], namer: Namer) -> None:
        self._pairs, self._namer = pairs, namer

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        cells = _cells(self._pairs[index])
        return Row(self._namer.name(OpId(*cells[:6])), *cells)


def _tensor_label(pair: Pair) -> str:
    row = pair.reference
    if pair.maker is None or pair.maker is (row.op.forward or row.op):
        return row.label
    inner = place_name(row.op.path.removeprefix(pair.maker.path).lstrip("."), row.op.kernel)
    return f"{row.label} of {inner}"


def _cells(pair: Pair) -> tuple[Any, ...]:
    ours, theirs = pair.reference, pair.candidate
    op = pair.maker or ours.op
    return (
        *(op.path, op.kernel, ours.op.phase, theirs.op.round, op.call, theirs.op.rank),
        *(_tensor_label(pair), pair.status, pair.error),
        *(None if pair.is_inner else pair.inherited, pair.own_error, pair.bound),
        *(pair.metrics or (None,) * 6),
        *(ours.dtype, theirs.dtype, ours.min, theirs.min, ours.max, theirs.max),
        *(ours.mean, theirs.mean, ours.l2_norm, theirs.l2_norm),
    )


def finding_of(match: Match, pair: Pair, explanation: Explanation) -> Finding:
    """Its `name` holds the op's own kernel, if any, until `Tally.named` knows the whole run."""
    op, theirs = explanation.op, pair.candidate.op
    counterpart: StoredOp | None = counterpart_of_maker(match, pair) if op is pair.maker else None
    causes = explanation.causes[:2]
    return Finding(
        name=op.kernel or "",
        path=op.path,
        candidate_path=counterpart.path if counterpart else None,
        type=(counterpart or op).type or op.type,
        kernel=explanation.kernel.kernel if explanation.kernel else op.kernel,
        phase=pair.reference.op.phase,
        round=theirs.round,
        call=op.call,
        rank=theirs.rank,
        source=explanation.source,
        tensor=_tensor_label(pair),
        error=pair.error,
        inherited_error=pair.inherited,
        own_error=pair.own_error,
        bound=pair.bound,
        cause="; ".join(cause.text for cause in causes) or None,
        cause_kind=causes[0].kind if causes else None,
    )
