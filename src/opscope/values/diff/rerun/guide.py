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
from opscope.ops.identity import path_name
from opscope.torch_private.dispatcher import unobserved
from opscope.values.diff.explaining.evidence import has_direct_evidence
from opscope.values.diff.judge import beyond_amplification, summing_error, working_precision
from opscope.values.diff.llama_cpp import errors_of_sums, has_llama_cpp
from opscope.values.diff.metrics import distance, masked_in_both, ordinary_elements
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import Declared, Precision, coarsest
from opscope.values.diff.rerun.formats import precisions_of
from opscope.values.diff.rows import StoredOp, StoredTensor
from opscope.values.diff.side import Array, Side

_MAX_SAMPLES = 8
# For a candidate that rounds in more places than the reference's code does, and for chance.
_MARGIN = 2
# n samples all fall short of the truth by a factor r with a chance of about r ** -n.
_SURE_ODDS = 1e4


@dataclass
class _Suspect:
    """A pair, or some of its elements, with more own error than one rounding of its result."""

    pair: Pair
    error: float
    floor: float
    exact: Array
    elements: Array | None = None
    spread: float | None = None

    @property
    def bound(self) -> float:
        return self.floor + _MARGIN * (self.spread or 0.0)

    @property
    def excess(self) -> float:
        return self.error / self.bound if self.bound else math.inf

    def sample(self, noisy: Array) -> None:
        noisy = noisy if self.elements is None else noisy[self.elements]
        self.spread = max(self.spread or 0.0, distance(self.exact, noisy).finite_error)


class InvalidRerun(Exception):
    """The rerun is not the computation that the reference run recorded."""


class Guide:
    def __init__(self, matches: Sequence[Match], candidate: Side, declared: Declared) -> None:
        self.matches = matches
        # The number of the noisy rerun that is under way, or None for the exact one.
        self.sample: int | None = None
        kernels = {op.kernel or "" for match in matches for r in match.candidates for op in r.ops}
        # A fused kernel rounds once, where a candidate that spells it out rounds each step.
        self.spells_out_attention = not any("scaled_dot_product" in name for name in kernels)
        self._candidate, self._declared = candidate, declared
        self._pairs: defaultdict[StoredTensor, list[Pair]] = defaultdict(list)
        self._precisions: dict[StoredOp, Precision] = {}
        self.is_llama_cpp = has_llama_cpp(candidate)
        self._errors_of_sums = errors_of_sums(candidate)
        self._suspects: dict[Pair, list[_Suspect]] = {}
        # Set to let the reference run on its own values, for the sake of these results.
        self._free_results: set[Pair] | None = None
        self._noisy_paths: set[str] | None = None
        for match in matches:
            self._precisions |= precisions_of(match)
            for pair in match.pairs:
                if not (pair.is_inner and pair.reference.op.is_inner):
                    self._pairs[pair.reference].append(pair)

    def settle(self, rerun: Callable[["Guide"], None]) -> None:
        """Give each pair that the rerun reaches its own error, its bound and its status."""
        pairs = [pair for match in self.matches for pair in match.pairs]
        before = [(pair.status, pair.own_error, pair.bound) for pair in pairs]
        rerun(self)
        self._sample(rerun, is_cut_off=all(map(_has_every_input, self.matches)))
        for pair, suspects in self._suspects.items():
            # Among those within their bounds, the noise that was drawn must not change the ranking.
            worst = max(suspects, key=lambda suspect: (max(suspect.excess, 1), suspect.error))
            if worst.spread is not None:
                pair.own_error, pair.bound = worst.error, worst.bound
                pair.status = "fault" if worst.excess > 1 else "rounding"

        first = next((pair for pair in pairs if pair.status == "fault"), None)
        if first is None:
            self._check_results(rerun, pairs)
        elif first in self._suspects and _is_impossible(first, self._suspects[first][0]):
            for pair, judged in zip(pairs, before, strict=True):
                pair.status, pair.own_error, pair.bound = judged
            raise InvalidRerun(
                f"{path_name(first.reference.op.path)} does not compute what the reference run "
                "has; its settings, or a state that it keeps, must have changed"
            )

    def settle_totals(self, rerun: Callable[["Guide"], None]) -> None:
        """With no values to rerun on, see which total errors noise alone would have made."""
        for match in self.matches:
            for pair in match.pairs:
                is_made = pair.error and pair.reference.name is None and not pair.is_inner
                if is_made and pair.status != "inherited" and has_direct_evidence(match, pair):
                    pair.status = "fault"
        pairs = [pair for match in self.matches for pair in match.pairs]
        self._free_results = {pair for pair in pairs if pair.status == "open"}
        if not self._free_results or any(pair.status == "fault" for pair in pairs):
            return
        rerun(self)
        sums = max(self._errors_of_sums.values(), default=0.0)
        for (suspect,) in self._suspects.values():
            # One token's error can lie in a single direction, and so vary more than most.
            suspect.error, suspect.floor = suspect.error / _MARGIN, sums
        self._sample(rerun, is_cut_off=False)
        for pair, (suspect,) in self._suspects.items():
            pair.bound = _MARGIN * suspect.bound
            pair.status = "open" if suspect.excess > 1 else "rounding"

    def _sample(self, rerun: Callable[["Guide"], None], is_cut_off: bool) -> None:
        """Rerun with noise until each error is within its bound, or the first is surely past it."""
        pending = [suspect for suspects in self._suspects.values() for suspect in suspects]
        for sample in range(_MAX_SAMPLES):
            if not pending or (sample and pending[0].excess > _SURE_ODDS ** (1 / sample)):
                break
            makers = {suspect.pair.maker.path for suspect in pending if suspect.pair.maker}
            self.sample, self._noisy_paths = sample, makers if is_cut_off else None
            rerun(self)
            pending = [s for s in pending if s.spread is not None and s.excess > 1]

    def _check_results(self, rerun: Callable[["Guide"], None], pairs: list[Pair]) -> None:
        """Where no op is at fault but the result is far off, see if noise alone gets that far."""
        limit = beyond_amplification(working_precision(self.matches[0]).roundoff)
        far = {p for p in pairs if p.is_result and limit < (p.error or 0) < math.inf}
        if not far or any(pair.is_trained or pair.status == "open" for pair in pairs):
            return
        # Their inputs' errors are not noise, and nor is the rounding of weights that were lent.
        if self.is_llama_cpp or any(pair.reference.op.path for pair in far):
            return
        self.sample, self._suspects, self._free_results = None, {}, far
        rerun(self)
        self._sample(rerun, is_cut_off=False)
        for pair, (suspect,) in self._suspects.items():
            if suspect.spread is not None and suspect.excess > _MARGIN:
                pair.status, pair.bound, pair.own_error = "open", suspect.bound, None
                pair.is_unexplained = True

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

    def pass_over(self, row: StoredTensor) -> None:
        for pair in self._pairs.get(row, ()):
            pair.status = "unjudged" if pair.status == "open" else pair.status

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
            if self._free_results is not None:
                for pair in self._free_results.intersection(pairs):
                    self._measure_freely(pair, pair.cut(whole))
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
            for suspect in self._suspects.get(pair, ()):
                suspect.sample(part)
            return

        apart = distance(part, found)
        pair.own_error, pair.own_scale = apart.error, apart.scale
        precision = self._precisions.get(pair.maker) or coarsest([pair.reference, pair.candidate])
        precision = self._with_declared(precision, pair.maker.path)
        sums = self._errors_of_sums.get(pair.maker.path, 0.0)
        floor = _floor(pair, precision, part.size, apart.norm) + sums
        if math.isinf(apart.error):
            # Kernels differ in how far they spread a NaN that they are given.
            pair.bound, pair.status = floor, "inherited" if math.isinf(pair.inherited) else "fault"
            return

        suspects = [_Suspect(pair, apart.error, floor, part)]
        if apart.error and (elements := ordinary_elements(part, apart.norm)) is not None:
            exact = part[elements]
            rest = distance(exact, found[elements])
            its_floor = _floor(pair, precision, exact.size, rest.norm) + sums
            suspects.append(_Suspect(pair, rest.error, its_floor, exact, elements))
        if any(suspect.excess > 1 and suspect.error for suspect in suspects):
            suspects[0].exact = part.copy()
            self._suspects[pair] = suspects
        else:
            pair.bound = floor
            pair.status = "rounding" if apart.error else "inherited" if pair.error else "same"

    def _measure_freely(self, pair: Pair, part: Array) -> None:
        if self.sample is None:
            self._suspects[pair] = [_Suspect(pair, pair.error or 0.0, 0.0, part.copy())]
        for suspect in () if self.sample is None else self._suspects.get(pair, ()):
            suspect.sample(part)

    def _with_declared(self, precision: Precision, path: str) -> Precision:
        return precision.join(self._declared.at(path))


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


def _floor(pair: Pair, precision: Precision, count: int, norm: float) -> float:
    """Return the error of rounding a result once, at its worst."""
    if not pair.reference.is_float:
        return 0.0
    underflow = 2.0 ** (precision.min_exponent - precision.digits) * math.sqrt(count)
    return precision.roundoff + summing_error(pair) + (underflow / norm if norm else 0)


def _is_impossible(pair: Pair, whole: _Suspect) -> bool:
    """An op cannot have made much more error than there is, before and after it."""
    is_exact = pair.error is not None and not pair.is_lower_bound
    return is_exact and whole.error > 4 * ((pair.error or 0) + pair.inherited) + whole.bound


def _has_every_input(match: Match) -> bool:
    """If so, the candidate's values cut each op off from the noise of those before it."""
    rows = (*match.reference_only, *(pair.reference for pair in match.misfits))
    unpaired = (row for row in rows if row.role == "input" and row.is_float)
    return all("mask" in (row.argument or "") for row in unpaired)
