"""Finds the counterpart of each op and each tensor, between two rounds."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher

from opscope.values.diff.pairing.paths import Paths
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor

Counterparts = dict[StoredOp, StoredOp]
_Rows = tuple[StoredTensor, StoredTensor]


def align(match: Match, candidate: StoredRound, paths: Paths) -> list[Pair]:
    """Pair rows by who they are, whatever their shapes, and note what is left over."""
    reference = match.reference
    counterparts = dict(_align_ops(reference, candidate, paths))
    match.counterparts.append(counterparts)
    backward = {op.forward: op for op in reference.ops if op.forward}
    pairs = []
    for ours, theirs in counterparts.items():
        if ours.is_inner and theirs.is_inner:
            # Its inputs are other ops' outputs.
            pairs += [Pair(*rows, ours, is_inner=True) for rows in _outputs_of(ours, theirs)]
            continue
        own, around = ours.forward or ours, _matched_around(ours, counterparts)
        for rows in _align_rows(match, ours, theirs):
            maker = (
                _giver(rows[0], around, backward, counterparts) if rows[0].role == "input" else own
            )
            pairs.append(Pair(*rows, maker, around))

    for rows in _align_parameters(match, candidate, paths):
        own = rows[0].op.forward or rows[0].op
        pairs.append(Pair(*rows, own, around=own))
    if len(counterparts) < len(candidate.ops):
        pairs += _align_bare_names(reference, candidate, counterparts, paths)
    return pairs


def _giver(
    row: StoredTensor, around: StoredOp | None, backward: Counterparts, counterparts: Counterparts
) -> StoredOp | None:
    """A gradient that reaches a module and the one around it unchanged comes from further out."""
    while row.op.phase == "backward" and around in backward and row.checksum is not None:
        if not any(
            r.role == "input" and r.checksum == row.checksum for r in backward[around].tensors
        ):
            break
        around = _matched_around(around, counterparts)
    return around


def _matched_around(op: StoredOp, counterparts: Counterparts) -> StoredOp | None:
    around = op.parent
    while around is not None and around not in counterparts:
        around = around.parent
    return around


def _align_ops(
    reference: StoredRound, candidate: StoredRound, paths: Paths
) -> Iterator[tuple[StoredOp, StoredOp]]:
    others = _by_place(candidate.ops, paths.in_reference)
    for place, ours in _by_place(reference.ops, str).items():
        theirs = others.get(place)
        if theirs is None:
            continue
        if len(ours) == len(theirs) and all(
            a.kernel == b.kernel and a.call == b.call for a, b in zip(ours, theirs, strict=True)
        ):
            yield from zip(ours, theirs, strict=True)
        else:
            positions = _common(tuple(map(_outline, ours)), tuple(map(_outline, theirs)))
            yield from ((ours[a], theirs[b]) for a, b in positions)


def _by_place(
    ops: Iterable[StoredOp], rename: Callable[[str], str]
) -> dict[Hashable, list[StoredOp]]:
    places: defaultdict[Hashable, list[StoredOp]] = defaultdict(list)
    for op in ops:
        places[rename(op.path), op.phase, op.kernel is None].append(op)
    return places


def _outline(op: StoredOp) -> tuple[Hashable, int]:
    """Describe an op by what tokens and dtypes leave alone."""
    shape = op.tensors[-1].shape if op.tensors else None
    return (op.kernel, shape and (len(shape), shape[-1])), op.call


@functools.lru_cache(maxsize=1024)
def _common(
    ours: tuple[tuple[Hashable, int], ...], theirs: tuple[tuple[Hashable, int], ...]
) -> list[tuple[int, int]]:
    """Match two sequences of calls, of which one has some inserted, fused or left unrecorded."""
    if set(ours) <= set(theirs) or set(theirs) <= set(ours):
        # Numbering is trusted only where a filter has plainly left gaps in it.
        shorter = min(ours, theirs, key=len)
        if shorter[0][1] > 0:
            return [(ours.index(call), theirs.index(call)) for call in shorter]
    mine, others = ([kind for kind, _ in calls] for calls in (ours, theirs))
    blocks = SequenceMatcher(None, mine, others, autojunk=False).get_matching_blocks()
    return [(a + step, b + step) for a, b, size in blocks for step in range(size)]


def _outputs_of(ours: StoredOp, theirs: StoredOp) -> Iterator[_Rows]:
    mine = [row for row in ours.tensors if row.role == "output"]
    return zip(mine, [row for row in theirs.tensors if row.role == "output"], strict=False)


def _align_rows(match: Match, ours: StoredOp, theirs: StoredOp) -> Sequence[_Rows]:
    mine = [row for row in ours.tensors if row.name is None]
    others = [row for row in theirs.tensors if row.name is None]
    if len(mine) == len(others):
        paired = list(zip(mine, others, strict=True))
        if all(
            a.argument == b.argument and a.role == b.role and a.index == b.index for a, b in paired
        ):
            return paired

    # torch's quantised Linear is called Linear too, but its input is `x`.
    has_one_input = all(sum(row.role == "input" for row in rows) == 1 for rows in (mine, others))

    def same_name(a: StoredTensor, b: StoredTensor) -> bool:
        return a.argument == b.argument and (a.argument is not None or a.index == b.index)

    def may_be_renamed(a: StoredTensor, b: StoredTensor) -> bool:
        is_named = all(row.argument and not row.argument.isdecimal() for row in (a, b))
        is_sole = a.role == "input" and has_one_input
        return a.is_float == b.is_float and (not is_named or is_sole or ours.type != theirs.type)

    paired = []
    for fits in (
        same_name,
        lambda a, b: may_be_renamed(a, b) and a.shape == b.shape and a.index == b.index,
        lambda a, b: may_be_renamed(a, b) and a.shape == b.shape,
        lambda a, b: may_be_renamed(a, b) and a.index == b.index == 0,
    ):
        for a, b in itertools.product(list(mine), list(others)):
            if a.role == b.role and fits(a, b) and a in mine and b in others:
                paired.append((a, b))
                mine.remove(a)
                others.remove(b)
    match.reference_only += mine
    match.candidate_only += others
    return paired


def full_name(row: StoredTensor) -> str:
    return f"{row.op.path}.{row.name}" if row.op.path else str(row.name)


def _align_parameters(match: Match, candidate: StoredRound, paths: Paths) -> Iterator[_Rows]:
    """Go by full name, since a module lists the parameters of any submodule without rows."""
    ours = {(full_name(r), r.role): r for r in reversed(match.reference.tensors) if r.name}
    theirs = {
        (paths.parameter(row.op.path, row.name), row.role): row
        for row in reversed(candidate.tensors)
        if row.name
    }
    yield from ((row, theirs[key]) for key, row in ours.items() if key in theirs)
    if ours.keys() != theirs.keys():
        counterparts = match.counterparts[-1]
        matched = set(counterparts.values())
        match.reference_only += [
            r for k, r in ours.items() if k not in theirs and r.op in counterparts
        ]
        match.candidate_only += [r for k, r in theirs.items() if k not in ours and r.op in matched]


def _align_bare_names(
    reference: StoredRound, candidate: StoredRound, counterparts: Counterparts, paths: Paths
) -> Iterator[Pair]:
    """A port's file may name a parameter, or one of the model's inputs or outputs: `logits`."""
    matched = set(counterparts.values())
    loose = [op for op in candidate.ops if op.type is None and op not in matched]
    named = (
        {full_name(row): row for row in reference.tensors if row.role == "parameter"}
        if loose
        else {}
    )
    for op in reference.outermost() if loose else ():
        named |= {row.argument: row for row in op.tensors if row.argument}
    for op in loose:
        ours = named.get(paths.in_reference(op.path))
        if ours is not None and len(op.tensors) == 1:
            counterparts.setdefault(ours.op, op)
            yield Pair(ours, op.tensors[0], None if ours.role == "input" else ours.op)
