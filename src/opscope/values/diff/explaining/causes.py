"""Says why a pair differs, where the data shows it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opscope.ops.identity import path_name
from opscope.values.diff.explaining.evidence import (
    changed_scalars,
    counterpart_of_maker,
    is_recorded_alike,
    one_sided,
    scalars_in,
)
from opscope.values.diff.explaining.locating import Located, computes, locate, ran_within
from opscope.values.diff.llama_cpp import is_llama_cpp
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairing.tokens import MAIN, token_rows
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import of_dtype
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor

_RANDOM_KERNELS = (
    "bernoulli",
    "dropout",
    "rand",
    "normal_",
    "uniform_",
    "multinomial",
    "exponential",
)
# About the most that a matrix loses to four bits with a scale per row.
_FOUR_BIT_ERROR = 0.3


class Cause(NamedTuple):
    kind: str  # one word: parameter, argument, shape, overflow and so on
    text: str


class Explanation(NamedTuple):
    op: StoredOp  # the reference's or, if it is extra, the candidate's
    kernel: StoredOp | None
    source: str | None
    causes: list[Cause]
    # Neither side need be wrong: both drew random numbers there, say.
    is_meaningless: bool = False


def explain(match: Match, pair: Pair) -> Explanation:
    ours, theirs = pair.maker, counterpart_of_maker(match, pair)
    round = match.round_of(pair.candidate)
    if ours is None or theirs is None:
        causes = [_given(pair), *_forgotten_mask(match.reference, round)]
        return Explanation(pair.reference.op, None, pair.candidate.op.source, causes)
    located = locate(match, pair, theirs, round)
    source = (located.kernel and located.kernel.source) or theirs.source
    if pair.reference.role == "parameter":
        # A fused or compiled module lists the parameters of the modules in it.
        holder = full_name(pair.reference).rpartition(".")[0]
        owner = ours if holder == ours.path else replace(ours, path=holder, type=None, call=0)
        return Explanation(owner, located.kernel, source, [_parameter(pair)], pair.may_be_drift)
    if pair.is_unexplained:
        text = "no one op is at fault, yet the result is further off than noise takes it"
        return Explanation(ours, None, source, [Cause("unexplained", text)])

    is_random = _is_random(match.reference, ours), _is_random(round, theirs)
    if any(is_random):
        return Explanation(ours, located.kernel, source, [_random(*is_random)], all(is_random))

    causes = list(_causes(match, pair, ours, theirs, located))
    missing, extra = _unmatched_submodules(match, pair, ours, theirs)
    if missing and extra and ours.type != theirs.type:
        return Explanation(ours, None, source, [_unpaired(missing[0], extra[0])])
    for ops, state in ((missing, "is missing"), (extra, "is extra")):
        causes[:0] = [Cause("op", f"{path_name(op.path)} ({op.type}) {state}") for op in ops[:1]]
    causes = causes or list(_forgotten_mask(match.reference, round))
    # Where one side has fused what the other has as a submodule, the parent answers for both.
    if bool(missing) != bool(extra) and located.kind is None and ours.type == theirs.type:
        blamed = (missing or extra)[0]
        return Explanation(blamed, None, blamed.source, causes)
    return Explanation(ours, located.kernel, source, causes)


def _causes(
    match: Match, pair: Pair, ours: StoredOp, theirs: StoredOp, located: Located
) -> Iterator[Cause]:
    if pair.error is None:
        yield Cause("shape" if pair.is_alike else "dtype", _shapes(pair))
    if math.isinf(pair.error or 0) or math.isinf(pair.own_error or 0):
        yield _not_finite(pair.reference, pair.candidate)
    if pair.is_shifted:
        yield Cause(
            "inputs", "the positions count the left padding; pass position_ids that skip it"
        )

    changes = changed_scalars(ours, theirs)
    yield from (Cause("argument", str(change)) for change in changes if change.is_number)
    if ours.type != theirs.type and ours.type and theirs.type:
        yield Cause("op", f"it is a {theirs.type}, not a {ours.type}")
    for role, noun in (("parameter", "parameter"), ("input", "argument")):
        for rows, op, state in (
            (match.reference_only, ours, "missing"),
            (match.candidate_only, theirs, "extra"),
        ):
            # A port's file, or another tool's dump, may simply not hold it.
            for row in one_sided(rows, op, role)[:2] if ours.type and theirs.type else ():
                yield Cause(noun, f"the {noun} {row.name or row.argument or row.index} is {state}")
    if located.kind is not None and not (located.kind == "argument" and changes):
        yield Cause(located.kind, located.text)
    if pair.own_scale is not None and abs(pair.own_scale) > 1e-3:
        yield Cause("scale", f"the result is the reference's times {pair.own_scale:.4g}")
    yield from (Cause("argument", str(change)) for change in changes if not change.is_number)
    for misfit in () if match.aligns_tokens else match.misfits:
        if misfit.maker is ours and misfit is not pair and misfit.is_alike:
            yield Cause("shape", _shapes(misfit))
    earlier = match.pairs[: match.pairs.index(pair)] if pair.error is not None else [pair]
    dtype = pair.candidate.dtype
    if dtype != pair.reference.dtype and all(p.candidate.dtype != dtype for p in earlier):
        yield Cause("dtype", f"the dtype is {dtype}, not {pair.reference.dtype}")
    is_port = not (ours.type and theirs.type) and not is_llama_cpp(match.candidates[0])
    if is_port and earlier and not _was_input_compared(ours, earlier):
        yield Cause("unmatched", "its inputs were not compared, so the fault may lie before it")


def _was_input_compared(op: StoredOp, earlier: list[Pair]) -> bool:
    """A port may have saved it under the op's own name, or as the output of the op before."""
    first = next((row.checksum for row in op.tensors if row.role == "input"), None)
    return earlier[-1].reference.op is op or (
        first is not None and any(pair.reference.checksum == first for pair in earlier)
    )


def _unpaired(ours: StoredOp, theirs: StoredOp) -> Cause:
    """A port's module has other parts than the original, which is no fault by itself."""
    return Cause(
        "unmatched",
        f"it was judged whole, as its parts have other names ({path_name(ours.path)}, "
        f"{path_name(theirs.path)}); pair them with a name map to look inside",
    )


def _forgotten_mask(ours: StoredRound, theirs: StoredRound) -> Iterator[Cause]:
    (tokens, mask), (other_tokens, other_mask) = (
        token_rows(round).get(MAIN, (None, None)) for round in (ours, theirs)
    )
    if tokens and mask and other_tokens and not other_mask:
        length, other_length = ((row.shape or ())[1] for row in (tokens, other_tokens))
        if other_length > length:
            text = (
                f"the candidate has more tokens and no {mask.argument}; if it is padded, pass one"
            )
            yield Cause("inputs", text)


def _given(pair: Pair) -> Cause:
    row = pair.reference
    if row.op.phase == "backward":
        return Cause("inputs", "the gradient that arrives already differs, so the loss does")
    what = _shapes(pair) if pair.error is None else f"{row.label} has other values"
    where = ", from code that was not recorded" if row.op.path or row.op.kernel else ""
    return Cause("inputs", f"the inputs already differ{where}: {what}")


def _shapes(pair: Pair) -> str:
    if not pair.is_alike:
        return f"{pair.reference.label} is {pair.candidate.dtype}, not {pair.reference.dtype}"
    ours, theirs = (list(row.shape or ()) for row in (pair.reference, pair.candidate))
    return f"the shape of {pair.reference.label} is {theirs}, not {ours}"


def _parameter(pair: Pair) -> Cause:
    ours, theirs = pair.reference, pair.candidate
    if pair.error is None:
        return Cause("shape", _shapes(pair))
    if pair.updates:
        when = "the first update" if pair.updates == 1 else f"{pair.updates} rounds of updates"
        text = f"the parameter {ours.name} differs after {when}, by more than its gradients did"
        return Cause("optimiser", f"{text}; check the optimiser and its learning rate")
    text = f"the parameter {ours.name} differs"
    tolerance = 2 * max(of_dtype(row.dtype).roundoff for row in (ours, theirs)) + 1e-6
    if pair.flaw is not None:
        text += f": {pair.flaw}"
    elif math.isinf(pair.error):
        text += ": it has NaN or Inf on one side"
    elif (
        ours.l2_norm
        and theirs.l2_norm is not None
        and not pair.is_lower_bound
        and not pair.placement
    ):
        ratio = theirs.l2_norm / ours.l2_norm
        statistics = zip(
            (ours.min, ours.max, ours.l2_norm),
            (theirs.min, theirs.max, theirs.l2_norm),
            strict=True,
        )
        if ratio == 0:
            text += ": it is all zeros"
        elif pair.error < 1.5 * abs(ratio - 1):
            text += f": it is the reference's times {ratio:.4g}"
        elif pair.error > 0.5 and all(
            math.isclose(a or 0, b or 0, rel_tol=tolerance) for a, b in statistics
        ):
            text += ": it has the same values in another order"
            text += ", as if transposed" if len(pair.shape) == 2 else ""
        elif pair.error < (_FOUR_BIT_ERROR if len(pair.shape) > 1 else 0.05):
            text += "; if it is meant to be rounded or quantised, declare its precision"
    return Cause("parameter", text)


def _not_finite(ours: StoredTensor, theirs: StoredTensor) -> Cause:
    if not theirs.nan_count and not theirs.inf_count:
        return Cause("overflow", "the reference has NaN or Inf where the candidate has none")
    size = max(abs(ours.min or 0), abs(ours.max or 0))
    largest = of_dtype(theirs.dtype).largest
    if size > largest:
        return Cause(
            "overflow",
            f"{theirs.dtype} overflows: the reference reaches {size:.3g}, past {largest:.5g}",
        )
    hint = "; float16 overflows at 65504" if theirs.dtype == "float16" else ""
    return Cause(
        "overflow", f"it turns finite inputs into {'NaN' if theirs.nan_count else 'Inf'}{hint}"
    )


def _is_random(round: StoredRound, op: StoredOp) -> bool:
    kernels = [op] if op.kernel else [o for o in round.ops if o.parent is op and o.kernel]
    for kernel in kernels:
        name = (kernel.kernel or "").partition(".")[2].lower()
        if scalars_in(kernel.arguments).get("dropout_p") or any(w in name for w in _RANDOM_KERNELS):
            return True
    settings = scalars_in(op.arguments)
    if kernels or not settings.get("training"):
        return False
    is_dropout = "drop" in (op.type or "").lower()
    rates = (v for name, v in settings.items() if "drop" in name or (is_dropout and name == "p"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _random(in_reference: bool, in_candidate: bool) -> Cause:
    if in_reference and in_candidate:
        fix = "in both runs, so they cannot be compared; call eval(), or give both one seed"
    else:
        fix = f"in the {'reference' if in_reference else 'candidate'} alone; call eval() on it"
    return Cause("random", f"dropout or sampling draws random numbers here {fix}")


def _unmatched_submodules(
    match: Match, pair: Pair, ours: StoredOp, theirs: StoredOp
) -> tuple[list[StoredOp], list[StoredOp]]:
    round = match.round_of(pair.candidate)
    mine = ran_within(match.reference, ours, pair.reference)
    others = ran_within(round, theirs, pair.candidate)
    # A compiled or fused module shows nothing of what is in it.
    if not is_recorded_alike(match.reference, round) or not mine or not others:
        return [], []
    counterparts = match.counterparts_near(pair.candidate)
    matched = set(counterparts.values())
    return (
        [op for op in mine if op.kernel is None and op not in counterparts and computes(op)],
        [op for op in others if op.kernel is None and op not in matched and computes(op)],
    )
