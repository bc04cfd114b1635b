"""Aligns a round as the one before it was aligned, if both runs have only repeated themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from opscope.values.diff.pairing.align import align
from opscope.values.diff.pairing.paths import Paths
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredOp, StoredRound

_OF_OP = attrgetter("path", "kernel", "phase", "call", "type")
_OF_TENSOR = attrgetter("role", "name", "argument", "dtype", "shape")


@dataclass(frozen=True)
class _Plan:
    """An alignment, with each op and row as its position in its round."""

    ops: tuple[list[int], list[int]]
    rows: tuple[list[int], list[int]]
    makers: list[int]
    arounds: list[int]
    are_inner: list[bool]
    one_sided: tuple[list[int], list[int]]


class Aligner:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._outlines: object = None
        self._plan: _Plan | None = None

    def align(self, match: Match, candidate: StoredRound) -> list[Pair]:
        if len(match.candidates) > 1:
            return align(match, candidate, self._paths)
        outlines = _outline(match.reference), _outline(candidate)
        is_repeat, self._outlines = outlines == self._outlines, outlines
        if is_repeat and self._plan is not None:
            match.is_repeat = True
            return _follow(self._plan, match, candidate)
        pairs = align(match, candidate, self._paths)
        # A plan is worth making only once rounds are seen to repeat.
        self._plan = _plan_of(match, candidate, pairs) if is_repeat else None
        return pairs


def _outline(round: StoredRound) -> tuple[list[Any], list[Any]]:
    return list(map(_OF_OP, round.ops)), list(map(_OF_TENSOR, round.tensors))


def _plan_of(match: Match, candidate: StoredRound, pairs: list[Pair]) -> _Plan:
    places: dict[StoredOp | None, int] = {None: -1}
    for round in (match.reference, candidate):
        places |= {op: place for place, op in enumerate(round.ops)}
    counterparts = match.counterparts[-1]
    return _Plan(
        ops=([places[op] for op in counterparts], [places[op] for op in counterparts.values()]),
        rows=([p.reference.position for p in pairs], [p.candidate.position for p in pairs]),
        makers=[places[pair.maker] for pair in pairs],
        arounds=[places[pair.around] for pair in pairs],
        are_inner=[pair.is_inner for pair in pairs],
        one_sided=(
            [r.position for r in match.reference_only],
            [r.position for r in match.candidate_only],
        ),
    )


def _follow(plan: _Plan, match: Match, candidate: StoredRound) -> list[Pair]:
    ours, theirs = match.reference.tensors, candidate.tensors
    ops = [*match.reference.ops, None]
    matched = zip(_at(ops, plan.ops[0]), _at(candidate.ops, plan.ops[1]), strict=True)
    match.counterparts.append(dict(matched))
    match.reference_only += _at(ours, plan.one_sided[0])
    match.candidate_only += _at(theirs, plan.one_sided[1])
    rows = _at(ours, plan.rows[0]), _at(theirs, plan.rows[1])
    return list(map(Pair, *rows, _at(ops, plan.makers), _at(ops, plan.arounds), plan.are_inner))


def _at(items: Sequence[Any], positions: list[int]) -> list[Any]:
    return list(map(items.__getitem__, positions))
