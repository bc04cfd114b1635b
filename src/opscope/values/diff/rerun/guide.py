"""Reruns the reference on the candidate's values, which separates own from inherited error.

Wherever the rerun reaches a tensor that the candidate has too, the two are compared and the
candidate's is put in its place. So each difference was made since the last such point, by the op
whose code ran in between. Every module runs once, in order, and its state stays right.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opscope.kernels.dense import densify
from opscope.ops.unit import Unit
from opscope.torch_private import unobserved
from opscope.values.diff.judge import working_precision
from opscope.values.diff.llama_cpp import errors_of_sums
from opscope.values.diff.metrics import distance, masked_in_both
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import Declared, Precision, coarsest
from opscope.values.diff.rows import StoredOp, StoredTensor
from opscope.values.diff.side import Array, Side

_MAX_SAMPLES = 8
# For a candidate that rounds in more places than the reference's code does, and for chance.
_MARGIN = 2
# n samples all fall short of the truth by a factor r with a chance of about r ** -n.
_SURE_ODDS = 1e4


@dataclass
class _Suspect:
    """A pair whose own error is more than one rounding of its result."""

    exact: Array
    floor: float
    spread: float | None = None

    @property
    def bound(self) -> float:
        return self.floor + _MARGIN * (self.spread or 0.0)


class Guide:
    def __init__(
        self, matches: Sequence[Match], candidate: Side, declared: Declared, units: dict[str, Unit]
    ) -> None:
        self.matches = matches
        # The number of the noisy rerun that is under way, or None for the exact one.
        self.sample: int | None = None
        self._candidate, self._declared, self._units = candidate, declared, units
        self._pairs: defaultdict[StoredTensor, list[Pair]] = defaultdict(list)
        self._precisions: dict[StoredOp, Precision] = {}
        self._errors_of_sums = errors_of_sums(candidate)
        self._suspects: dict[Pair, _Suspect] = {}
        self._noisy_paths: set[str] | None = None
        for match in matches:
            self._precisions |= _precisions(match)
            for pair in match.pairs:
                if not (pair.is_inner and pair.reference.op.is_inner):
                    self._pairs[pair.reference].append(pair)

    def settle(self, rerun: Callable[["Guide"], None], advance: Callable[[], None]) -> None:
        """Rerun exactly, then with noise until each own error is within its bound or past it."""
        rerun(self)
        is_cut_off = all(map(_has_every_input, self.matches))
        for sample in range(_MAX_SAMPLES):
            advance()
            pending = {p: s for p, s in self._suspects.items() if (p.own_error or 0) > s.bound}
            if sample:
                pending = {pair: s for pair, s in pending.items() if s.spread is not None}
            if not pending or (sample and _is_sure(*next(iter(pending.items())), sample)):
                break
            makers = {pair.maker.path for pair in pending if pair.maker}
            self.sample, self._noisy_paths = sample, makers if is_cut_off else None
            rerun(self)

        for pair, suspect in self._suspects.items():
            if suspect.spread is not None:
                pair.bound = suspect.bound
                pair.status = "fault" if (pair.own_error or 0) > pair.bound else "rounding"

    def noise_in(
        self, op: StoredOp | None, path: str, around: Precision | None
    ) -> Precision | None:
        """Return the precision to disturb an op with. `around` is that of the op around it."""
        if self.sample is None:
            return None
        if around is None and self._noisy_paths is not None and path not in self._noisy_paths:
            return None
        precision = (self._precisions.get(op) if op else None) or around
        return precision and self._with_declared(precision, path)

    def is_from_caller(self, row: StoredTensor) -> bool:
        return any(pair.maker is None for pair in self._pairs.get(row, ()))

    def knows(self, row: StoredTensor) -> bool:
        return row in self._pairs

    def meet(self, row: StoredTensor, tensor: Tensor, measures: bool = True) -> Tensor | None:
        """Compare the rerun's tensor, and return one with the candidate's values if they differ."""
        pairs = self._pairs.get(row)
        if not pairs or tensor.is_nested or tuple(tensor.shape) != row.shape:
            return None
        with unobserved():
            whole = as_array(tensor)
            if whole is None or (whole.dtype.kind in "fc") != row.is_float:
                return None
            merged = None
            for pair in pairs:
                found = pair.candidate_values(self._candidate)
                if found is None:
                    continue
                part = pair.cut(whole)
                if measures and pair.maker and not pair.is_inner:
                    self._measure(pair, part, found)
                where = pair.placement.reference if pair.placement else (...,)
                if pair.placement and pair.placement.same_layout:
                    where, part, found = (...,), whole, self._candidate.values(pair.candidate)
                if found is not None and not np.array_equal(part, found):
                    merged = whole.copy() if merged is None else merged
                    with np.errstate(all="ignore"):
                        merged[where] = _keeping_masks(part, found)
            return (
                None if merged is None else torch.empty_like(tensor).copy_(torch.from_numpy(merged))
            )

    def _measure(self, pair: Pair, part: Array, found: Array) -> None:
        assert pair.maker is not None
        if self.sample is not None:
            if (suspect := self._suspects.get(pair)) is not None:
                spread = distance(suspect.exact, part).finite_error
                suspect.spread = max(suspect.spread or 0.0, spread)
            return

        apart = distance(part, found)
        pair.own_error, pair.own_scale = apart.error, apart.scale
        precision = self._precisions.get(pair.maker) or coarsest([pair.reference, pair.candidate])
        precision = self._with_declared(precision, pair.maker.path)
        floor = 0.0
        if pair.reference.is_float:
            underflow = 2.0 ** (precision.min_exponent - precision.digits) * math.sqrt(part.size)
            floor = precision.roundoff + (underflow / apart.norm if apart.norm else 0)
            floor += self._errors_of_sums.get(pair.maker.path, 0.0)
        if apart.error <= floor:
            pair.bound = floor
            pair.status = "rounding" if apart.error else "inherited" if pair.error else "same"
        elif math.isinf(apart.error):
            # Kernels differ in how far they spread a NaN that they are given.
            pair.bound, pair.status = floor, "inherited" if math.isinf(pair.inherited) else "fault"
        else:
            self._suspects[pair] = _Suspect(part.copy(), floor)

    def _with_declared(self, precision: Precision, path: str) -> Precision:
        return precision.join(self._declared.within(self._units.get(path) or Unit(path, "", None)))


def as_array(tensor: Tensor) -> Array | None:
    dense, note = densify(tensor)
    if dense is None or note is not None:
        return None
    if dense.is_floating_point() and dense.dtype not in (torch.float16, torch.float64):
        dense = dense.float()
    return dense.cpu().numpy()


def as_tensor(values: Array, row: StoredTensor) -> Tensor:
    return torch.from_numpy(np.array(values)).to(getattr(torch, row.dtype))


def _keeping_masks(ours: Array, theirs: Array) -> Array:
    return (
        np.where(masked_in_both(ours, theirs), ours, theirs) if ours.dtype.kind == "f" else theirs
    )


def _is_sure(pair: Pair, suspect: _Suspect, samples: int) -> bool:
    excess = (pair.own_error or 0) / suspect.bound if suspect.bound else math.inf
    return bool(excess > _SURE_ODDS ** (1 / samples))


def _has_every_input(match: Match) -> bool:
    """If so, the candidate's values cut each op off from the noise of those before it."""
    rows = (*match.reference_only, *(pair.reference for pair in match.misfits))
    unpaired = (row for row in rows if row.role == "input" and row.is_float)
    return all("mask" in (row.argument or "") for row in unpaired)


def _precisions(match: Match) -> dict[StoredOp, Precision]:
    """Find the coarsest format that each op's own code handles, on either side."""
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
