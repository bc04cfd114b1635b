"""What a run of llama.cpp says of its own precision, and what ggml's formats can do to a weight."""

import math
import re

import numpy as np

from opscope.values.diff.explaining.evidence import scalars_in
from opscope.values.diff.pairs import Pair
from opscope.values.diff.precision import FLOAT64, Precision, of_dtype
from opscope.values.diff.rows import StoredRound, StoredTensor
from opscope.values.diff.side import Array, Side

_FLOATS = {"f16": "float16", "bf16": "bfloat16"}
_DEQUANTISED = "dequantised from "
# A block's step is its largest value over 2^(bits-1). Even where that value is all of a block of
# 32, so √32 times its RMS, the error's RMS is 1.63 times the RMS over 2^(bits-1). Quantisers
# that clip, or weigh columns by importance, get the rest.
_ROW_ERROR = 2.5
_ROWS_AT_ONCE = 1024


def is_llama_cpp(round: StoredRound) -> bool:
    return bool(scalars_in(round.settings).get("runtime") == "llama.cpp")


def has_llama_cpp(*sides: Side) -> bool:
    return any("precision" in entry for side in sides for entry in side.model[:1])


def recorded_precisions(*sides: Side) -> dict[str, Precision]:
    """Return, by path, the format that each module's own code works in."""
    found: dict[str, Precision] = {}
    for entry in (entry for side in sides for entry in side.model if entry.get("precision")):
        precision = _precision(str(entry["precision"]))
        found[entry["path"]] = found.get(entry["path"], FLOAT64).join(precision)
    return found


def errors_of_sums(side: Side) -> dict[str, float]:
    """Return, by path, what adding up in float16 can do, which no rerun in PyTorch shows."""
    errors = {}
    for entry in (entry for entry in side.model if entry.get("float16_terms")):
        # Roundings add up as a random walk, until terms are small enough beside their sum to be
        # lost one after another. The worst case is `terms`; 1,700 tokens were seen to reach 1/24.
        terms = entry["float16_terms"]
        error = of_dtype("float16").roundoff * (math.sqrt(terms) / 2 + terms / 8)
        # In a run of layers, the block answers for its attention.
        errors[entry["path"]] = errors[entry["parent"]] = error
    return errors


def _precision(name: str) -> Precision:
    """`name` is ggml's for a type of weights or, with "-cache" after it, of keys and values."""
    kind = name.removesuffix("-cache")
    if kind in _FLOATS:
        return of_dtype(_FLOATS[kind])
    bits = bits_of(kind)
    if kind != name:
        return Precision(name, 11, weight_bits=bits, activation_bits=bits)
    # To meet such weights, activations are quantised to eight bits, in blocks of the same size.
    block = 32 if re.fullmatch(r"q\d_\d|iq4_nl|mxfp4", kind) else 256
    return Precision(name, 11, weight_bits=bits, activation_bits=8, block=block)


def bits_of(kind: str) -> int:
    digit = re.search(r"[1-8]", kind)
    return max(int(digit[0]), 2) if digit else 2


def quantised_as(row: StoredTensor) -> str | None:
    note = row.note or ""
    return note.removeprefix(_DEQUANTISED) if note.startswith(_DEQUANTISED) else None


class QuantisedWeights:
    """Four bits move a weight by a tenth of its norm, which would hide much damage.

    But they move each row about as far, and in no particular direction.
    """

    def __init__(self, reference: Side, candidate: Side) -> None:
        self._reference, self._candidate = reference, candidate
        self._known: dict[object, tuple[float, float, str | None]] = {}

    def judge(self, pair: Pair) -> bool:
        """Set the pair's bound and, if it is past that, its flaw; or return False."""
        ours, theirs = pair.reference, pair.candidate
        kinds = [kind for row in (ours, theirs) if (kind := quantised_as(row))]
        if not kinds or not pair.error or math.isinf(pair.error):
            return False
        key = ours.checksum, theirs.checksum
        if key not in self._known:
            self._known[key] = self._examine(pair, kinds)
        error, pair.bound, pair.flaw = self._known[key]
        pair.own_error = error if pair.flaw else None
        return True

    def _examine(self, pair: Pair, kinds: list[str]) -> tuple[float, float, str | None]:
        ours, theirs, error = pair.reference, pair.candidate, pair.error or 0.0
        stored = sum(2 * of_dtype(row.dtype).roundoff for row in (ours, theirs))
        step = sum(2.0 ** (1 - bits_of(kind)) for kind in kinds)
        bound = _ROW_ERROR * step + stored
        expected, found = self._reference.values(ours), pair.candidate_values(self._candidate)

        scale = (theirs.l2_norm or 0.0) / ours.l2_norm if ours.l2_norm else 1.0
        if expected is not None and found is not None and expected.ndim > 1:
            apart, norms, products = _by_row(expected, found)
            # A block's scale is a float16, so it is no finer than that format's subnormals.
            floor = 2.0**-24 / step * math.sqrt(expected.shape[-1])
            (bad,) = np.nonzero(apart > bound * norms + floor)
            if 0 < len(bad) < len(norms) / 2:
                worst = float((apart[bad] / np.maximum(norms[bad], floor)).max())
                is_zero = not found.reshape(len(norms), -1)[bad].any()
                state = "all zeros" if is_zero else f"further off than {kinds[-1]} explains"
                return worst, bound, f"{len(bad)} of its rows are {state}, from row {bad[0]}"
            scale = float(products.sum() / (norms @ norms)) if norms.any() else 1.0

        # Noise adds to a norm, and clipping takes from a projection, by the error's square.
        drift = step**2 + 3 * step / math.sqrt(math.prod(pair.shape)) + 2.0**-9 + stored
        # A sketch may overstate the error. An unrelated matrix has a factor near 0, and error 1.4.
        slack = 1.5 if abs(scale) > 0.5 else 1.1
        if abs(scale - 1) > drift and error <= math.hypot(bound, slack * (scale - 1)) and scale:
            return abs(scale - 1), drift, f"it is the reference's times {scale:.3g}"
        if error > bound:
            flaw = f"it is further off than {kinds[-1]} explains" if scale else "it is all zeros"
            return error, bound, flaw
        return error, bound, None


def _by_row(expected: Array, found: Array) -> tuple[Array, Array, Array]:
    """Return each row's distance, its norm in the reference, and its product with that."""
    width = expected.shape[-1]
    expected, found = expected.reshape(-1, width), found.reshape(-1, width)
    parts = []
    for start in range(0, len(expected), _ROWS_AT_ONCE):
        ours, theirs = (a[start : start + _ROWS_AT_ONCE].astype("f8") for a in (expected, found))
        apart = theirs - ours
        pairs = (apart, apart), (ours, ours), (ours, theirs)
        parts.append([np.einsum("ij,ij->i", *pair) for pair in pairs])
    distances, squares, products = np.concatenate(parts, axis=1)
    return np.sqrt(distances), np.sqrt(squares), products
