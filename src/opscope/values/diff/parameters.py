"""Judges parameters: as they were stored, and as training moves them."""

import math
from dataclasses import dataclass

import numpy as np

from opscope.values.diff.llama_cpp import QuantisedWeights
from opscope.values.diff.pairs import Match, Pair, Status
from opscope.values.diff.precision import Declared, Precision, of_dtype
from opscope.values.diff.rows import StoredTensor

# Adam turns the noise in a gradient near zero into a whole step, but few gradients are that small.
_NOISY_SHARE_OF_UPDATE = 0.5


@dataclass(frozen=True)
class _Start:
    """A parameter of the reference as it was first seen, and how far storing it can move it."""

    row: StoredTensor
    bound: float


class Parameters:
    def __init__(self, declared: Declared, quantised: QuantisedWeights) -> None:
        self._declared, self._quantised = declared, quantised
        self._starts: dict[tuple[str, str | None], _Start] = {}
        self.updates = 0

    def judge(self, match: Match, implied: Precision, is_after_noise: bool) -> bool:
        """Return whether training has taken the two models apart."""
        pairs = [p for p in match.pairs if p.reference.role == "parameter" and p.error is not None]
        for pair in pairs:
            pair.status = self._status(pair, implied)
        trained = [pair for pair in pairs if pair.is_trained]
        self.updates += bool(trained)

        moved = [pair for pair in trained if pair.status == "fault" and pair.error != math.inf]
        if not moved:
            return False
        # An optimiser has put the gradients' errors into them, which explains only so much.
        apart, allowed = zip(*map(self._distances, trained), strict=True)
        has_parted = not is_after_noise or math.hypot(*apart) > math.hypot(*allowed)
        for pair in moved:
            pair.updates, pair.may_be_drift = self.updates, is_after_noise and self.updates > 1
            distance, limit = self._distances(pair)
            if is_after_noise and not (has_parted and distance > limit):
                pair.status, pair.own_error = "inherited", None
        return has_parted

    def _status(self, pair: Pair, implied: Precision) -> Status:
        ours, theirs = pair.reference, pair.candidate
        if self._quantised.judge(pair):
            return "fault" if pair.flaw else "rounding"
        start = self._starts.get((ours.op.path, ours.name))
        pair.is_trained = start is not None and (
            start.row.checksum != ours.checksum or start.row.l2_norm != ours.l2_norm
        )
        if start is None or pair.is_trained:
            precision = of_dtype(ours.dtype).join(of_dtype(theirs.dtype)).join(implied)
            if ours.op.path not in self._declared.recorded:  # There, the dtype is the whole truth.
                precision = precision.join(self._declared.at(ours.op.path))
            start = _Start(ours, _storage_error(ours, precision))
            self._starts.setdefault((ours.op.path, ours.name), start)
        if not pair.error:
            return "same"
        pair.bound = start.bound
        if pair.error <= pair.bound:
            return "rounding"
        pair.own_error = pair.error
        return "fault"

    def _distances(self, pair: Pair) -> tuple[float, float]:
        """Return how far apart a trained parameter is, and how far noise may have taken it."""
        ours = pair.reference
        first, now = self._starts[ours.op.path, ours.name].row.sketch, ours.sketch
        if first is None or now is None or not ours.l2_norm:
            return 0.0, 0.0
        stored = (pair.bound or 0.0) * ours.l2_norm * math.sqrt(self.updates)
        update = float(np.linalg.norm(now - first))
        return (pair.error or 0.0) * ours.l2_norm, stored + _NOISY_SHARE_OF_UPDATE * update


def _storage_error(row: StoredTensor, precision: Precision) -> float:
    """Return how far a parameter can move by being stored: a whole step, in case it was cut."""
    step = 2.0 ** (precision.min_exponent - precision.digits)
    if precision.weight_bits is not None:
        step = 2 * max(abs(row.min or 0), abs(row.max or 0)) / (2**precision.weight_bits - 2)
    count = math.prod(row.shape or ())
    return 2 * precision.roundoff + (
        step / 2 * math.sqrt(count) / row.l2_norm if row.l2_norm else 0
    )
