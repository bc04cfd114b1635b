"""Faults that leave nothing to measure: a result of another shape, or none; a lost gradient."""

from collections.abc import Iterator

from opscope.values.diff.explaining.causes import Cause
from opscope.values.diff.explaining.evidence import is_recorded_alike
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairing.matching import is_cached
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor

Counterparts = dict[StoredOp, StoredOp]


def broken_shapes(match: Match) -> list[Pair]:
    """Layouts may differ inside a model, as long as its own inputs and outputs agree."""
    if match.aligns_tokens or len(match.candidates) > 1:
        return []
    outer = [pair for pair in match.misfits if _is_the_models(pair)]
    return outer and [pair for pair in match.misfits if pair.is_alike or pair in outer]


def _is_the_models(pair: Pair) -> bool:
    row = pair.reference
    if row.op.parent or row.name or is_cached(row):
        return False
    # A mask may be given as numbers or as booleans.
    is_result = row.role == "output" and row.op.phase == "forward" and not row.op.path
    return is_result or (row.index == 0 and pair.is_alike)


def absences(match: Match) -> Iterator[tuple[Pair, Cause]]:
    """Each pair has the reference's row, and any of the candidate's to say where and when."""
    for round, counterparts in zip(match.candidates, match.counterparts, strict=True):
        outermost = round.outermost()
        if is_recorded_alike(match.reference, round) and not any(op.error for op in outermost):
            yield from _lost_results(match, counterparts)
            yield from _lost_gradients(match, round, counterparts)


def _lost_results(match: Match, counterparts: Counterparts) -> Iterator[tuple[Pair, Cause]]:
    for row in match.reference_only:
        ours, theirs = row.op, counterparts.get(row.op)
        if ours.path or ours.phase != "forward" or row.role != "output" or theirs is None:
            continue
        # Collections, such as `attentions` or a cache, come and go with the settings.
        is_due = "." not in (row.argument or "") and ours.type == theirs.type
        is_due &= all(
            other.op is not ours or other.role != "input" for other in match.reference_only
        )
        if theirs.tensors and (is_due or all(r.role != "output" for r in theirs.tensors)):
            yield Pair(row, theirs.tensors[-1], ours), Cause("op", f"{row.label} is missing")


def _lost_gradients(
    match: Match, round: StoredRound, counterparts: Counterparts
) -> Iterator[tuple[Pair, Cause]]:
    gradients = [row for row in match.reference.tensors if row.op.forward is not None]
    if not gradients or not any(op.phase == "backward" for op in round.ops):
        return
    pairs = [
        pair for pair in (*match.pairs, *match.misfits) if pair.candidate.op.rank == round.rank
    ]
    paired = {pair.reference for pair in pairs}
    shared = {full_name(row) for row in paired if row.role == "parameter"}
    lost = [row for row in gradients if row not in paired and row.l2_norm]

    # It matters only if a parameter that both have, or the model's input, goes without.
    def is_felt(row: StoredTensor) -> bool:
        return full_name(row) in shared if row.name else not row.op.path and row.role == "output"

    if not any(map(is_felt, lost)):
        return
    for row in lost:
        ours = row.op.forward
        theirs = counterparts.get(ours) if ours else None
        if ours is None or theirs is None or not theirs.tensors or (row.index and not is_felt(row)):
            continue
        if row.role == "input":  # It never arrived, so the cut is in the code that took the output.
            ours = _first_reached(ours, lost, counterparts)
        # A detach shows where the gradient ends, and the modules after it merely have none to give.
        if not row.name and (cut := _last_detach(round, theirs, counterparts)) is not None:
            ours, theirs = cut
        why = "frozen or unused" if row.name else "detached, or run without gradients"
        text = f"the {row.label} is missing: something is {why}"
        yield Pair(row, theirs.tensors[-1], ours), Cause("gradient", text)
        return


def _first_reached(op: StoredOp, lost: list[StoredTensor], counterparts: Counterparts) -> StoredOp:
    unreached = {row.op.forward for row in lost if row.role == "input" and row.index == 0}
    while op.parent is not None and (op in unreached or op not in counterparts):
        op = op.parent
    return op


def _last_detach(
    round: StoredRound, before: StoredOp, counterparts: Counterparts
) -> tuple[StoredOp, StoredOp] | None:
    """Return, on both sides, the module that ran a detach that the reference does not."""
    originals = {theirs: ours for ours, theirs in counterparts.items()}
    end = before.tensors[-1].position
    for op in reversed(round.ops):
        is_extra = op.kernel == "aten.detach" and op.phase == "forward" and op not in originals
        if is_extra and op.parent in originals and op.tensors and op.tensors[0].position < end:
            return originals[op.parent], op.parent
    return None
