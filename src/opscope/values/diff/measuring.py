"""Each pair's total error, from the best that the runs hold: values, sketches or statistics."""

import math
import struct
from typing import Any

from opscope.kernels.summary import SKETCH_SIZE
from opscope.values.diff.metrics import Metrics, is_mask_value, measure, relative
from opscope.values.diff.pairs import Pair
from opscope.values.diff.precision import of_dtype
from opscope.values.diff.rows import StoredTensor
from opscope.values.diff.side import Side

_EQUAL = Metrics(1.0, 0.0, 0.0, 0.0, 1.0, 1.0)
_unpack = struct.Struct(f"{SKETCH_SIZE}d").unpack
_MAX_REMEMBERED = 1 << 14
# ATB's statistics have six decimals.
_ATB_RESOLUTION = 1e-6


class Measurer:
    def __init__(self, reference: Side, candidate: Side) -> None:
        self._reference, self._candidate = reference, candidate
        self._same_checksums = reference.checksum_kind == candidate.checksum_kind
        formats = reference.format, candidate.format
        self._resolution = _ATB_RESOLUTION if "atb" in formats else 0.0
        self._is_summed_coarsely = "msprobe" in formats and formats[0] != formats[1]
        # One op's output is the next one's input, and a parameter is the same in every round.
        self._known: dict[object, tuple[float, Metrics]] = {}
        self._estimates: dict[object, float | None] = {}

    def measure(self, pair: Pair) -> None:
        ours, theirs, placement = pair.reference, pair.candidate, pair.placement
        has_values = ours.payload is not None and theirs.payload is not None
        is_whole = placement is None or placement.same_layout
        if is_whole and ours.checksum == theirs.checksum is not None and self._same_checksums:
            pair.error, pair.metrics = 0.0, _EQUAL if has_values else None
        elif (not has_values or not self._from_values(pair)) and is_whole:
            key = ours.sketch_bytes and theirs.sketch_bytes and (ours.checksum, theirs.checksum)
            pair.error = self._estimates.get(key)
            if pair.error is None:
                self._estimate(pair)
                _remember(self._estimates, key, pair.error)

    def _from_values(self, pair: Pair) -> bool:
        rows = pair.reference, pair.candidate
        key = tuple((row.op.rank, row.payload, row.view) for row in rows)
        known = self._known.get(key) if pair.placement is None else None
        if known is None:
            expected = self._reference.values(pair.reference)
            found = pair.candidate_values(self._candidate)
            if expected is None or found is None:
                return False
            distance, metrics = measure(pair.cut(expected), found)
            known = distance.error, metrics
            _remember(self._known, key if pair.placement is None else None, known)
        pair.error, pair.metrics = known
        return True

    def _estimate(self, pair: Pair) -> None:
        ours, theirs = pair.reference, pair.candidate
        if ours.l2_norm is None or theirs.l2_norm is None:
            return
        if (ours.nan_count or theirs.nan_count or ours.inf_count or theirs.inf_count) and (
            ours.strays != theirs.strays
        ):
            pair.error = math.inf
        elif _is_mask(ours) or _is_mask(theirs):
            pair.error = _between_masks(ours, theirs)
            pair.is_drowned = bool(ours.max) and not ours.neg_inf_count
            if pair.is_drowned and pair.error is not None:
                pair.error = max(pair.error, 1e-300)
        elif bool(ours.neg_inf_count) != bool(theirs.neg_inf_count):
            pair.error = math.inf
        elif ours.sketch_bytes and theirs.sketch_bytes:
            sketched = math.dist(_unpack(ours.sketch_bytes), _unpack(theirs.sketch_bytes))
            # The sketch is an estimate, and the norms' difference is a sure minimum.
            apart = max(sketched, abs(ours.l2_norm - theirs.l2_norm))
            # The checksums differ, so something does, if only the sign of a zero.
            pair.error = max(relative(apart, ours.l2_norm), 1e-300) if ours.is_float else 1.0
        else:
            pair.error, pair.is_lower_bound = self._at_least(ours, theirs), True
            has_checksums = self._same_checksums and None not in (ours.checksum, theirs.checksum)
            if has_checksums or (ours.dtype != theirs.dtype and ours.is_float):
                pair.error = max(pair.error, 1e-300)

    def _at_least(self, ours: StoredTensor, theirs: StoredTensor) -> float:
        """Two tensors are no closer than their norms, their extremes or their sums allow."""
        norm, count = ours.l2_norm or 0.0, math.prod(ours.shape or ())
        weights = {"l2_norm": 1.0, "min": 1.0, "max": 1.0, "mean": math.sqrt(count)}
        apart = 0.0
        for name, weight in weights.items():
            expected, found = getattr(ours, name), getattr(theirs, name)
            if expected is not None and found is not None and math.isfinite(expected - found):
                apart = max(apart, weight * (abs(expected - found) - self._resolution))
        error = relative(apart, norm)
        if self._is_summed_coarsely:
            # msProbe sums in float32, one value after another, and rounds to the tensor's dtype.
            roundoff = max(of_dtype(row.dtype).roundoff for row in (ours, theirs))
            return 0.0 if error <= roundoff + math.sqrt(count) * 2.0**-22 else error
        return error


def _remember(known: dict[object, Any], key: object, value: object) -> None:
    if len(known) > _MAX_REMEMBERED:
        known.clear()
    if key is not None:
        known[key] = value


def measure_shards(pairs: list[Pair]) -> None:
    """Shards have no sketch in common with the whole, but their norms add up to its own."""
    whole = pairs[0].reference
    parts = {str(pair.placement and pair.placement.reference): pair.candidate for pair in pairs}
    norms = [part.l2_norm for part in parts.values()]
    if whole.l2_norm is None or None in norms or _is_mask(whole):
        return
    error = relative(abs(math.hypot(*filter(None, norms)) - whole.l2_norm), whole.l2_norm)
    for pair in pairs:
        is_stray = pair.candidate.strays > whole.strays
        pair.error, pair.is_lower_bound = math.inf if is_stray else error, True


def _is_mask(row: StoredTensor) -> bool:
    return row.min is not None and row.min < 0 and is_mask_value(row.min, row.dtype)


def _between_masks(ours: StoredTensor, theirs: StoredTensor) -> float | None:
    """Compare which elements are masked. Their size drowns all else, and differs by dtype."""
    if ours.neg_inf_count or theirs.neg_inf_count or ours.sketch is None or theirs.sketch is None:
        return None
    if not (_is_mask(ours) and _is_mask(theirs)):
        return 1.0
    assert ours.min is not None
    assert theirs.min is not None
    difference = ours.sketch / ours.min - theirs.sketch / theirs.min
    return relative(math.sqrt(difference.dot(difference)), (ours.l2_norm or 0) / -ours.min)
