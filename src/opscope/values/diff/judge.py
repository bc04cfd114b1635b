"""Judges each pair from the two runs alone. A rerun, where there is one, then overrules it.

Without a rerun, an op's own error is unknown. It is only known to be small where the total error
is, and large where the total has grown more than any usable op could have made it grow.
"""

import functools
import math
from collections import defaultdict

from opscope.ops.unit import Unit
from opscope.values.diff.explaining.evidence import has_direct_evidence
from opscope.values.diff.llama_cpp import QuantisedWeights, is_llama_cpp
from opscope.values.diff.pairs import Match, Pair, Status
from opscope.values.diff.precision import FLOAT32, Declared, Precision, coarsest, of_dtype
from opscope.values.diff.rows import Shape, StoredOp, StoredTensor

# An op reads rounded inputs and rounded weights, and rounds its result.
_ROUNDINGS_PER_OP = 3


def beyond_amplification(noise: float) -> float:
    """No op is taken to lose more than half of the correct digits that it is given."""
    return math.sqrt(noise)


def growth(pair: Pair) -> float:
    """Return an error as a multiple of what its op was given and could add by rounding."""
    return (pair.error or 0.0) / (pair.inherited + (pair.bound or 0) or 1)


def working_precision(match: Match) -> Precision:
    """Return the coarsest floats that the rounds compute in. Eight bits only ever store."""
    rounds = (match.reference, *match.candidates)
    # llama.cpp computes in float32, but for the modules that its run names.
    rows = (row for round in rounds if not is_llama_cpp(round) for row in round.tensors)
    found = coarsest(row for row in rows if "8_" not in row.dtype)
    return found.join(FLOAT32) if any(map(is_llama_cpp, rounds)) else found


class Judge:
    """Serves one rank of the reference, whose rounds it is shown in order."""

    def __init__(
        self, declared: Declared, units: dict[str, Unit], quantised: QuantisedWeights
    ) -> None:
        self._declared, self._units, self._quantised = declared, units, quantised
        # Each parameter's state when it was first seen, and how far storing it can move it.
        self._parameters: dict[object, tuple[object, float]] = {}
        self._working = FLOAT32
        # From the round before: its largest error, and the checksums of the pairs in it.
        self.carried = 0.0
        self._met_before: set[tuple[int | None, int | None]] = set()

    def judge(self, match: Match) -> None:
        if not match.is_repeat:
            recorded = self._declared.recorded.values()
            self._working = functools.reduce(Precision.join, recorded, working_precision(match))
        precision = self._working
        # By op: the largest error in anything that its own code has been given so far.
        given: defaultdict[StoredOp | None, float] = defaultdict(float, {None: self.carried})
        met: set[tuple[int | None, int | None]] = set()
        may_accuse = not (match.has_hidden_padding and _masks_differ_in_kind(match))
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
            if pair.is_inner:
                pass
            elif ours.role == "parameter":
                pair.status = self._judge_parameter(pair)
            elif not error:
                pair.status = "same"
            elif checksums in met or checksums in self._met_before:
                pair.status = "inherited"
            else:
                # A sum of n terms is off by at most n roundings of its accumulator.
                precision = self._widen(precision, pair)
                accumulator = min(precision.roundoff, FLOAT32.roundoff)
                pair.bound = _ROUNDINGS_PER_OP * precision.coarseness
                typical = pair.bound + math.sqrt(longest + steps) * accumulator
                pair.bound += (longest + steps) * accumulator
                limit = beyond_amplification(pair.inherited + typical)
                # If an unsettled op before it made the error grow more, that one is as likely.
                accuses = may_accuse and precision.weight_bits is None and growth(pair) > steepest
                pair.status = _status(match, pair, max(limit, pair.bound) if accuses else math.inf)

                if pair.status == "open":
                    steepest = max(steepest, growth(pair))

            if error:
                if None not in checksums:
                    met.add(checksums)
                highest = error if error > highest else highest
                if given[own] < error:
                    given[own] = error
                if given[pair.around] < error:
                    given[pair.around] = error
        self.carried, self._met_before = given[None], met

    def _widen(self, precision: Precision, pair: Pair) -> Precision:
        if self._declared:
            precision = precision.join(self._declared_at(pair.maker or pair.reference.op))
        if "8_" in pair.candidate.dtype or "8_" in pair.reference.dtype:
            precision = precision.join(coarsest((pair.reference, pair.candidate)))
        return precision

    def _declared_at(self, op: StoredOp) -> Precision:
        return self._declared.within(self._units.get(op.path) or Unit(op.path, "", None))

    def _judge_parameter(self, pair: Pair) -> Status:
        ours, theirs = pair.reference, pair.candidate
        if self._quantised.judge(pair):
            return "fault" if pair.flaw else "rounding"
        key, state = (ours.op.path, ours.name), (ours.checksum, ours.l2_norm)
        first = self._parameters.get(key)
        pair.is_trained = first is not None and first[0] != state
        if first is None or pair.is_trained:
            precision = of_dtype(ours.dtype).join(of_dtype(theirs.dtype))
            if ours.op.path not in self._declared.recorded:  # There, the dtype is the whole truth.
                precision = precision.join(self._declared_at(ours.op))
            bound = _storage_error(ours, precision)
            self._parameters.setdefault(key, (state, bound))
        else:
            bound = first[1]
        if not pair.error:
            return "same"
        pair.bound = bound
        if pair.error <= bound:
            return "rounding"
        if pair.is_trained and self.carried and math.isfinite(pair.error):
            pair.inherited = self.carried
            return "inherited"  # An optimiser has put the gradients' errors into it.
        pair.own_error = pair.error
        return "fault"


def _storage_error(row: StoredTensor, precision: Precision) -> float:
    """Return how far a parameter can move by being stored: a whole step, in case it was cut."""
    step = 2.0 ** (precision.min_exponent - precision.digits)
    if precision.weight_bits is not None:
        step = 2 * max(abs(row.min or 0), abs(row.max or 0)) / (2**precision.weight_bits - 2)
    count = math.prod(row.shape or ())
    return 2 * precision.roundoff + (
        step / 2 * math.sqrt(count) / row.l2_norm if row.l2_norm else 0
    )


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
    if pair.error > limit:
        return "fault"
    if pair.maker is None:
        # The caller's code, such as a loss, is not in the runs, and neither is its fault.
        if pair.inherited:
            return "inherited"
        return "open" if pair.reference.op.path else "fault"
    has_grown = pair.error > pair.inherited + pair.bound
    return "fault" if has_grown and has_direct_evidence(match, pair) else "open"


def _masks_differ_in_kind(match: Match) -> bool:
    """If so, attention is computed in two ways, which leave different values in the padding."""
    rows = (*match.reference_only, *match.candidate_only, *(p.reference for p in match.misfits))
    return any("mask" in (row.argument or "") for row in rows)
