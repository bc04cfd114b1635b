"""How far apart two arrays are: our relative error, and msProbe's metrics."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 15
# Attention masks hold -inf, their dtype's lowest number, or a power of ten from -1e4 down.
_FLOAT16_MASK, _WIDE_MASK, HIGHEST_MASK = -65504.0 / 2, -1e38, -9800.0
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
    return value <= HIGHEST_MASK and bool(_masked(np.array(value), dtype == "float16"))


def _masked(values: NDArray[Any], is_float16: bool) -> NDArray[np.bool_]:
    with np.errstate(all="ignore"):
        exponents = np.log10(-values.astype(np.float64))
        is_power = (values <= HIGHEST_MASK) & (np.abs(exponents - np.round(exponents)) < 0.01)
    masked: NDArray[np.bool_] = is_power | (values <= (_FLOAT16_MASK if is_float16 else _WIDE_MASK))
    return masked


def masked_in_both(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.bool_]:
    masked = np.asarray((reference <= HIGHEST_MASK) & (candidate <= HIGHEST_MASK))
    if masked.any():
        ours, theirs = (_masked(a[masked], a.dtype == np.float16) for a in (reference, candidate))
        masked[masked] = ours & theirs
    return masked


def ordinary_elements(values: NDArray[Any], norm: float) -> NDArray[np.bool_] | None:
    """Leave out masks and the largest 1%, if those are so large as to hide the others' error."""
    if values.dtype.kind != "f" or values.size < 16:
        return None
    sizes = np.abs(values, dtype=np.float64 if values.dtype == np.float64 else np.float32)
    dropped, ordinary = max(values.size // 100, 1), values > HIGHEST_MASK
    if ordinary.all() and sizes.max() * math.sqrt(dropped) < 0.97 * norm:
        return None
    ordinary &= sizes <= np.partition(sizes.ravel(), -dropped - 1)[-dropped - 1]
    rest = math.sqrt(np.square(sizes[ordinary], dtype=np.float64).sum())
    return ordinary if 0 < rest < norm / 4 else None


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
                    part.min() > HIGHEST_MASK and part.max() < math.inf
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
