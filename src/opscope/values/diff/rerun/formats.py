"""The coarsest format that each op's own code handles, on either side."""

from collections import defaultdict

from opscope.values.diff.judge import working_precision
from opscope.values.diff.pairs import Match
from opscope.values.diff.precision import Precision, coarsest
from opscope.values.diff.rows import StoredOp, StoredTensor


def precisions_of(match: Match) -> dict[StoredOp, Precision]:
    rows: defaultdict[StoredOp, list[StoredTensor]] = defaultdict(list)
    has_kernels: set[StoredOp] = set()
    matched = {op: op for counterparts in match.counterparts for op in counterparts}
    theirs = {b: a for counterparts in match.counterparts for a, b in counterparts.items()}
    for rounds, known in (([match.reference], matched), (match.candidates, theirs)):
        for op in (op for round in rounds for op in round.ops):
            # A cast to eight bits and back is quantisation, which has to be declared.
            seen = [row for row in op.tensors if not (op.is_inner and "8_" in row.dtype)]
            if op in known and not op.is_inner:
                rows[known[op].forward or known[op]] += seen
            around = op.parent
            while around is not None and around not in known:
                around = around.parent
            if around is not None:
                rows[known[around]] += [row for row in seen if row.name is None or op not in known]
                if op.kernel is not None and known is theirs:
                    has_kernels.add(known[around])
    # Under autocast, float32 may go in and come out with 16 bits in between.
    working = working_precision(match)
    return {
        op: coarsest(found) if op in has_kernels else coarsest(found).join(working)
        for op, found in rows.items()
    }
