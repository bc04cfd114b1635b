"""Judges each pair from the two runs alone. A rerun, where there is one, then overrules it.

Without a rerun, an op's own error is unknown. It is only known to be small where the total error
is, and large where the total has grown more than any usable op could have made it grow.
"""

import functools
import math
from collections import defaultdict

from opscope.values.diff.explaining.evidence import has_direct_evidence
from opscope.values.diff.llama_cpp import QuantisedWeights, is_llama_cpp
from opscope.values.diff.pairs import Match, Pair, Status
from opscope.values.diff.parameters import Parameters
from opscope.values.diff.precision import (
    FLOAT32,
    FLOAT64,
    Declared,
    Precision,
    coarsest,
    exact_in,
    of_dtype,
)
from opscope.values.diff.rows import Shape, StoredOp

# An op reads rounded inputs and rounded weights, and rounds its result.
_ROUNDINGS_PER_OP = 3


def beyond_amplification(noise: float) -> float:
    """No op is taken to lose more than half of the correct digits that it is given."""
    return math.sqrt(noise)


def growth(pair: Pair) -> float:
    """Return an error as a multiple of what its op was given and could add by rounding."""
    return (pair.error or 0.0) / (pair.inherited + (pair.bound or 0) or 1)


def summing_error(pair: Pair) -> float:
    """Outside a matrix product, a kernel may sum a gradient's rows in the 16 bits that it has."""
    row = pair.reference
    if row.role != "parameter_grad" or not row.shape:
        return 0.0
    inputs = [r for r in (row.op.forward or row.op).tensors if r.role == "input"]
    is_table = bool(inputs) and not inputs[0].is_float
    arriving = next((r.shape for r in row.op.tensors if r.role == "input"), None)
    if not arriving or (len(row.shape) == 2 and not is_table):
        return 0.0
    terms = math.prod(arriving) / max(row.shape[-1 if is_table else 0], 1)
    return math.sqrt(terms) * max(of_dtype(r.dtype).roundoff for r in (row, pair.candidate))


def cancellation(pair: Pair) -> float:
    """Return how much smaller a bias's gradient is than the terms that it is the sum of.

    Its error follows the terms. Before a softmax or a norm, they cancel and leave only noise.
    """
    row = pair.reference
    name = row.name or ""
    if row.role != "parameter_grad" or not name.endswith("bias") or not row.l2_norm:
        return 1.0
    if "." not in name:
        terms = next((r.l2_norm for r in row.op.tensors if r.role == "input"), None)
        return max(1.0, (terms or 0.0) / row.l2_norm)
    # Its module has no rows, but the weight's gradient has the same terms, once for each input.
    sibling = name.removesuffix("bias") + "weight"
    weight = next((r for r in row.op.tensors if r.name == sibling and r.role == row.role), row)
    inputs = math.prod(weight.shape or ()) / math.prod(row.shape or ())
    return max(1.0, (weight.l2_norm or 0.0) / math.sqrt(inputs) / row.l2_norm)


def implied_precision(match: Match) -> Precision:
    """A port's file may hold 16-bit values as float32, which is how they get into NumPy."""
    rounds = (match.reference, *match.candidates)
    ports = (round for round in rounds if not any(op.type for op in round.ops))
    return functools.reduce(Precision.join, (exact_in(port.tensors) for port in ports), FLOAT64)


def working_precision(match: Match) -> Precision:
    """Return the coarsest floats that the rounds compute in. Eight bits only ever store."""
    rounds = (match.reference, *match.candidates)
    # llama.cpp computes in float32, but for the modules that its run names.
    rows = (row for round in rounds if not is_llama_cpp(round) for row in round.tensors)
    found = coarsest(row for row in rows if "8_" not in row.dtype).join(implied_precision(match))
    return found.join(FLOAT32) if any(map(is_llama_cpp, rounds)) else found


class Judge:
    """Serves one rank of the reference, whose rounds it is shown in order."""

    def __init__(self, declared: Declared, quantised: QuantisedWeights) -> None:
        self._declared, self._parameters = declared, Parameters(declared, quantised)
        self._working = FLOAT32
        # From the round before: its largest error, and the checksums of the pairs in it.
        self.carried = 0.0
        self.met_before: set[tuple[int | None, int | None]] = set()

    def judge(self, match: Match) -> None:
        if not match.is_repeat:
            self._working = self._declared.with_all_recorded(working_precision(match))
        precision = self._working
        # By op: the largest error in anything that its own code has been given so far.
        given: defaultdict[StoredOp | None, float] = defaultdict(float, {None: self.carried})
        met: set[tuple[int | None, int | None]] = set()
        has_parted = self._parameters.judge(match, implied_precision(match), bool(self.carried))
        may_accuse = not (has_parted or (match.has_hidden_padding and _masks_differ_in_kind(match)))
        longest = steps = 0
        shape: Shape = ()
        steepest = 0.0
        # An op whose inputs one side lacks may have been given anything that came before.
        has_inputs: set[StoredOp | None] = {None}
        highest = self.carried

        for pair in match.pairs:
            ours, error = pair.reference, pair.error
            if error is None or (ours.op.is_inner and pair.is_inner):
                continue
            own = ours.op.forward or ours.op
            if ours.role == "input":
                has_inputs.add(own)
            if ours.shape is not shape and (ours.role == "input" or own not in has_inputs):
                shape = ours.shape or ()
                longest = max(longest, 0, *shape[-2:])
            steps += 1
            pair.inherited = given[pair.maker] if pair.maker in has_inputs else highest
            checksums = ours.checksum, pair.candidate.checksum
            magnified = cancellation(pair) if error and ours.name else 1.0
            if pair.is_inner or ours.role == "parameter":
                pass
            elif not error:
                pair.status = "same"
            elif checksums in met or checksums in self.met_before:
                pair.status = "inherited"
            else:
                # A sum of n terms is off by at most n roundings of its accumulator.
                precision = self._widen(precision, pair)
                accumulator = min(precision.roundoff, FLOAT32.roundoff)
                pair.bound = _ROUNDINGS_PER_OP * precision.coarseness
                typical = pair.bound + math.sqrt(longest + steps) * accumulator
                pair.bound += (longest + steps) * accumulator + summing_error(pair)
                pair.bound *= magnified
                limit = beyond_amplification(pair.inherited + typical) * magnified
                # If an unsettled op before it made the error grow more, that one is as likely.
                accuses = may_accuse and precision.weight_bits is None and growth(pair) > steepest
                pair.status = _status(match, pair, max(limit, pair.bound) if accuses else math.inf)

                if pair.status == "open":
                    # After a flipped choice, such as of an expert, rows may be in any order.
                    steepest = max(steepest, growth(pair) if ours.is_float else math.inf)
                if pair.is_drowned:
                    steepest = math.inf

            if error:
                error /= magnified
                if None not in checksums:
                    met.add(checksums)
                highest = error if error > highest else highest
                if given[own] < error:
                    given[own] = error
                if given[pair.around] < error:
                    given[pair.around] = error
        self.carried, self.met_before = given[None], met

    def _widen(self, precision: Precision, pair: Pair) -> Precision:
        if self._declared:
            precision = precision.join(
                self._declared.within((pair.maker or pair.reference.op).path)
            )
        if "8_" in pair.candidate.dtype or "8_" in pair.reference.dtype:
            precision = precision.join(coarsest((pair.reference, pair.candidate)))
        return precision


def _status(match: Match, pair: Pair, limit: float) -> Status:
    assert pair.error is not None
    assert pair.bound is not None
    if pair.error <= pair.bound and pair.reference.is_float:
        return "rounding"
    if math.isinf(pair.error):
        return "inherited" if math.isinf(pair.inherited) else "fault"
    if not pair.reference.is_float:
        # Rounding can flip an argmax, but only if floats went in that differed.
        return "open" if pair.inherited and pair.maker else "fault"
    if pair.error > limit and not (pair.inherited and _is_through_kink(pair)):
        return "fault"
    if pair.maker is None:
        # The caller's code, such as a loss, is not in the runs, and neither is its fault.
        if pair.inherited:
            return "inherited"
        return "open" if pair.reference.op.path else "fault"
    has_grown = pair.error > pair.inherited + pair.bound
    return "fault" if has_grown and has_direct_evidence(match, pair) else "open"


def _is_through_kink(pair: Pair) -> bool:
    """A ReLU's gradient is all or nothing, and rounding may take an input across zero."""
    forward = pair.reference.op.forward
    rows = forward.tensors if forward and pair.maker is forward else []
    return any(row.role == "output" and row.min == 0 for row in rows)


def _masks_differ_in_kind(match: Match) -> bool:
    """If so, attention is computed in two ways, which leave different values in the padding."""
    rows = (*match.reference_only, *match.candidate_only, *(p.reference for p in match.misfits))
    return any("mask" in (row.argument or "") for row in rows)
