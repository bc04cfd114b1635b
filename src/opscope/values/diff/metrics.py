"""How far apart two arrays are: our relative error, and msProbe's metrics."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 15
# Attention masks hold -inf or their dtype's lowest number, which says the same in any dtype.
_FLOAT16_MASK, _WIDE_MASK = -65504.0 / 2, -1e38
_Chunk = NDArray[np.float64]


class Metrics(NamedTuple):
    cosine: float
    euclidean_distance: float
    max_absolute_error: float
    max_relative_error: float
    within_0_001: float  # the share of elements whose relative error is below 0.001
    within_0_005: float


class Distance(NamedTuple):
    error: float  # infinite if NaN or Inf is on one side alone
    finite_error: float  # over the elements that are finite on both sides
    norm: float  # the reference's
    scale: float | None  # the factor between the two, if that is nearly all the difference


def is_mask_value(value: float, dtype: str) -> bool:
    return value <= (_FLOAT16_MASK if dtype == "float16" else _WIDE_MASK)


def masked_in_both(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.bool_]:
    lowest = [
        _FLOAT16_MASK if a.dtype == np.float16 else _WIDE_MASK for a in (reference, candidate)
    ]
    masked: NDArray[np.bool_] = (reference <= lowest[0]) & (candidate <= lowest[1])
    return masked


def distance(reference: NDArray[Any], candidate: NDArray[Any]) -> Distance:
    totals = _Totals(reference, candidate)
    for _ in totals.chunks():
        pass
    return totals.distance()


def measure(reference: NDArray[Any], candidate: NDArray[Any]) -> tuple[Distance, Metrics]:
    totals = _Totals(reference, candidate)
    # As in msProbe, a zero of the reference is replaced by its dtype's epsilon.
    epsilon = np.finfo(reference.dtype if reference.dtype.kind in "fc" else float).eps
    max_absolute = max_relative = 0.0
    within = [0, 0]
    for expected, difference in totals.chunks():
        absolute, size = np.abs(difference), np.abs(expected)
        size[size == 0] = epsilon
        relative = absolute / size
        max_absolute = max(max_absolute, absolute.max())
        max_relative = max(max_relative, relative.max())
        within[0] += int(np.count_nonzero(relative < 0.001))
        within[1] += int(np.count_nonzero(relative < 0.005))
    shares = (count / totals.count if totals.count else 1.0 for count in within)
    largest = float(max_absolute), float(max_relative)
    return totals.distance(), Metrics(totals.cosine(), math.sqrt(totals.dd), *largest, *shares)


class _Totals:
    """Sums of products of r, the reference, and d, the candidate's difference from it."""

    def __init__(self, reference: NDArray[Any], candidate: NDArray[Any]) -> None:
        self._arrays = _flat(reference), _flat(candidate)
        self._is_whole = reference.dtype.kind in "biu" and candidate.dtype.kind in "biu"
        self.count = self._arrays[0].size
        self.rr = self.rd = self.dd = 0.0
        self._unequal = 0
        self._has_stray = False

    def chunks(self) -> Iterator[tuple[_Chunk, _Chunk]]:
        """Add up piece by piece, so that float64 copies stay small."""
        for start in range(0, self.count, _CHUNK):
            raw = [array[start : start + _CHUNK] for array in self._arrays]
            with np.errstate(all="ignore"):
                expected, found = (part.astype(np.float64) for part in raw)
                if self._is_whole:
                    self._unequal += int(np.count_nonzero(raw[0] != raw[1]))
                elif not all(
                    part.min() > _FLOAT16_MASK and part.max() < math.inf
                    for part in (expected, found)
                ):
                    self._set_aside(masked_in_both(*raw), expected, found)
                difference = found - expected
                # `@` would wake BLAS's threads, which take longer than the work.
                self.rr += float(np.einsum("i,i", expected, expected))
                self.rd += float(np.einsum("i,i", expected, difference))
                self.dd += float(np.einsum("i,i", difference, difference))
                yield expected, difference

    def _set_aside(self, masked: NDArray[np.bool_], expected: _Chunk, found: _Chunk) -> None:
        finite = np.isfinite(expected) & np.isfinite(found)
        agree = masked | (expected == found) | (np.isnan(expected) & np.isnan(found))
        self._has_stray |= not (finite | agree).all()
        expected[masked | ~finite] = found[masked | ~finite] = 0

    def cosine(self) -> float:
        cc = max(self.rr + 2 * self.rd + self.dd, 0.0)
        if not self.rr or not cc:
            return math.nan if self.dd else 1.0
        return max(-1.0, min(1.0, (self.rr + self.rd) / math.sqrt(self.rr) / math.sqrt(cc)))

    def distance(self) -> Distance:
        norm = math.sqrt(self.rr)
        if self._is_whole:  # An index that is off by one is as wrong as any other.
            error = math.sqrt(self._unequal / self.count) if self._unequal else 0.0
            return Distance(error, error, norm, None)
        error = relative(math.sqrt(self.dd), norm)
        is_scaled = self.count > 1 and self.rd**2 > 0.9 * self.rr * self.dd > 0
        scale = 1 + self.rd / self.rr if is_scaled else None
        return Distance(math.inf if self._has_stray else error, error, norm, scale)


def relative(difference: float, norm: float) -> float:
    """Against a reference of zeros, any difference is the whole of the candidate."""
    return difference / norm if norm else float(difference > 0)


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
