"""Finds the kernel at fault within a faulty module, where kernels were recorded."""

import math
from typing import NamedTuple

from opscope.values.diff.explaining.evidence import changed_scalars
from opscope.values.diff.metrics import distance
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor

# A stored run does not say which kernels are views, and reading one must not need torch.
_SELECTIONS = {f"aten.{name}" for name in ("_to_copy", "slice", "select", "split", "expand", "cat")}


class Located(NamedTuple):
    kernel: StoredOp | None  # the candidate's or, if it is missing there, the reference's
    kind: str | None = None
    text: str = ""


def ran_within(round: StoredRound, op: StoredOp, until: StoredTensor) -> list[StoredOp]:
    """List the kernels and submodules that a call ran itself, before it made a tensor."""
    if until.op.phase == "backward":  # These have no parent.
        inside = (o for o in round.ops if o.kernel and o.phase == "backward" and o.path == op.path)
    else:
        inside = (o for o in round.ops if o.parent is op and o.phase == "forward")
    return [o for o in inside if o.tensors and o.tensors[-1].position < until.position]


def computes(op: StoredOp) -> bool:
    """Say whether an op did more than cast, slice or rearrange one of its inputs."""
    result = op.tensors[-1]
    inputs = [row for row in op.tensors if row.role == "input"]
    if op.kernel is None:
        return not any(row.checksum == result.checksum is not None for row in inputs)
    if op.kernel in _SELECTIONS or not result.is_float:
        return False
    return not (len(inputs) == 1 and _has_same_values(inputs[0], result))


def _has_same_values(a: StoredTensor, b: StoredTensor) -> bool:
    is_as_large = math.isclose(a.l2_norm or 0, b.l2_norm or 0, rel_tol=1e-9)
    return is_as_large and (a.min, a.max) == (b.min, b.max)


def locate(match: Match, pair: Pair, theirs: StoredOp, round: StoredRound) -> Located:
    """`theirs` is the candidate's counterpart of the pair's maker, and `round` is where it ran."""
    assert pair.maker is not None
    if theirs.kernel is not None:
        return Located(theirs)
    counterparts = match.counterparts_near(pair.candidate)
    mine = [op for op in ran_within(match.reference, pair.maker, pair.reference) if op.kernel]
    others = [op for op in ran_within(round, theirs, pair.candidate) if op.kernel]
    working = [op for op in others if computes(op)]
    if not all(any(op.kernel for op in side.ops) for side in (match.reference, round)) or (
        pair.reference.role == "parameter_grad"
    ):
        return Located(None)
    if pair.candidate.role == "parameter":
        readers = (
            op for op in working if any(_has_same_values(pair.candidate, r) for r in op.tensors)
        )
        return Located(next(readers, working[-1] if working else None))
    spoilt = (op for op in others if math.isinf(pair.error or 0) and any(op.tensors[-1].strays))
    if first := next(spoilt, None):
        return Located(first)

    # The fault lies no later than the first kernel whose error stands out from what went in.
    ran = set(others)
    errors = {p.reference.op: p.error or 0 for p in match.pairs if p.candidate.op in ran}
    size = min(pair.own_error or math.inf, pair.error or math.inf) / 3
    jump = next((op for op in mine if errors.get(op, 0) > max(size, 2 * pair.inherited)), None)
    if jump is not None:
        mine, others = mine[: mine.index(jump) + 1], others[: others.index(counterparts[jump]) + 1]

    for op in mine:
        if op in counterparts and (computes(op) or computes(counterparts[op])):
            changes = changed_scalars(op, counterparts[op])
            if changes := [change for change in changes if not isinstance(change.reference, list)]:
                return Located(counterparts[op], "argument", f"{op.kernel}'s {changes[0]}")
    if (reader := _reader_of_other_constant(match.reference, mine, counterparts)) is not None:
        op, row = reader
        text = (
            f"a buffer or a constant differs: {row.label} of {op.kernel}, {list(row.shape or ())}"
        )
        return Located(counterparts[op], "buffer", text)
    matched = set(counterparts.values())
    missing = [op for op in mine if op not in counterparts and computes(op)]
    extra = [op for op in others if op not in matched and computes(op)]
    if extra and _names(extra) == _names(missing):
        return Located(extra[0])
    if extra and missing:
        return Located(
            extra[0], "op", f"it runs {_names(extra)} where the reference runs {_names(missing)}"
        )
    if extra:
        return Located(extra[-1], "op", f"it runs an extra {_names(extra)}")
    if missing:
        return Located(missing[0], "op", f"the reference's {_names(missing)} is missing")
    return Located(counterparts[jump] if jump else working[-1] if working else None)


def _reader_of_other_constant(
    round: StoredRound, kernels: list[StoredOp], counterparts: dict[StoredOp, StoredOp]
) -> tuple[StoredOp, StoredTensor] | None:
    """Find an input that no op made and no module was given, and that the candidate has changed."""
    first_seen = {row.checksum: row for row in reversed(round.tensors)}
    parameters = {row.checksum for row in round.tensors if row.name}
    for op in (op for op in kernels if op in counterparts):
        for ours, theirs in zip(op.tensors, counterparts[op].tensors, strict=False):
            is_constant = ours.role == "input" and first_seen[ours.checksum] is ours
            if is_constant and ours.checksum not in parameters and ours.shape == theirs.shape:
                mine, other = ours.sketch, theirs.sketch
                if mine is not None and other is not None and distance(mine, other).error > 0.01:
                    return op, ours
    return None


def _names(ops: list[StoredOp]) -> str:
    names = list(dict.fromkeys(op.kernel or "" for op in ops))
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
