"""Passes over a round of statistics, with NumPy alone, if it cannot change the answer.

A long run repeats one round's ops with new values. Judging each in Python would take most of a
diff's time, so the last judged round is the pattern, and only a round that breaks it is judged.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.kernels.summary import SKETCH_SIZE
from opscope.values.diff.columns import Stretch, hashes
from opscope.values.diff.metrics import HIGHEST_MASK
from opscope.values.diff.pairs import Match
from opscope.values.diff.reader import RawRound

_FACTS = np.dtype(
    [(name, "i8") for name in ("outline", "shape", "checksum")]
    + [("norm", "f8"), ("is_plain", "?"), ("has_values", "?")]
)


class Skimmed(NamedTuple):
    compared: int
    differing: int
    output_error: float | None


class _Side(NamedTuple):
    """What must stay the same for a round to be a repeat, and its rows."""

    outline: tuple[bytes, bytes]
    facts: NDArray[Any]
    sketches: NDArray[np.float64]


class Skimmer:
    def __init__(
        self, match: Match, ours: RawRound, theirs: RawRound, suspicion: float | None
    ) -> None:
        """`suspicion` is the growth that a suspect must pass, or None while all is identical."""
        pairs = match.pairs
        self._suspicion = suspicion
        sides = _side(ours), _side(theirs)
        self._outlines = [side.outline for side in sides]
        self._rows = np.array([(p.reference.position, p.candidate.position) for p in pairs]).T
        self._checksums = self._checksums_of(*sides)
        self._is_judged = np.array([not pair.is_inner for pair in pairs])
        self._is_made = np.array([pair.maker is not None for pair in pairs])
        self._results = [n for n, p in enumerate(pairs) if p.is_result and p.reference.index == 0]
        # A bound only grows along a round, so an earlier one will do for a pair that got none.
        self._bounds = np.maximum.accumulate(
            [0.0 if pair.reference.name else pair.bound or 0.0 for pair in pairs]
        )
        self._bounds[[bool(p.reference.name) or not p.reference.is_float for p in pairs]] = 0
        # The tensor that gave each op its largest error then is still among those that it is given.
        firsts = {pair.error: n for n, pair in reversed(list(enumerate(pairs))) if pair.error}
        self._sources = np.array([firsts.get(pair.inherited, -1) for pair in pairs])

    def checksums(self) -> set[tuple[int | None, int | None]]:
        """Return those of the last round's pairs."""
        return set(map(tuple, self._checksums.T.tolist()))

    def skim(self, ours: RawRound, theirs: RawRound) -> Skimmed | None:
        sides = _side(ours), _side(theirs)
        if [side.outline for side in sides] != self._outlines:
            return None
        a, b = (side.facts[rows] for side, rows in zip(sides, self._rows, strict=True))
        if (a["shape"] != b["shape"]).any() or any(s.facts["has_values"].any() for s in sides):
            return None

        differs = a["checksum"] != b["checksum"]
        errors = np.zeros(len(a) + 1)  # The last stands for an op that was given no error.
        if differs.any():
            apart = sides[0].sketches[self._rows[0]] - sides[1].sketches[self._rows[1]]
            sketched = np.sqrt(np.einsum("ij,ij->i", apart, apart))
            with np.errstate(all="ignore"):
                errors[:-1] = np.maximum(sketched, np.abs(a["norm"] - b["norm"])) / a["norm"]
            errors[:-1][~differs] = 0
        checksums = self._checksums_of(*sides)
        keys, earlier = (both[0] * 31 + both[1] for both in (checksums, self._checksums))
        # As for the judge, a pair that has been met before is only being passed on.
        firsts = np.unique(np.concatenate([earlier, keys]), return_index=True)[1] - len(earlier)
        new = firsts[firsts >= 0]
        new = new[differs[new] & self._is_judged[new]]
        if not (a["is_plain"] & b["is_plain"] & self._is_unremarkable(errors))[new].all():
            return None
        self._checksums = checksums
        output_error = float(errors[self._results].max()) if self._results else None
        return Skimmed(len(a), int(differs.sum()), output_error)

    def _is_unremarkable(self, errors: NDArray[np.float64]) -> NDArray[np.bool_]:
        own, given, bounds = errors[:-1], errors[self._sources], self._bounds
        if self._suspicion is None:
            return np.zeros(len(own), bool)
        is_modest = (own <= self._suspicion * (given + bounds)) & (own**2 <= given)
        is_unremarkable: NDArray[np.bool_] = (own <= bounds) | (is_modest & self._is_made)
        return is_unremarkable & (bounds > 0)

    def _checksums_of(self, ours: _Side, theirs: _Side) -> NDArray[np.int64]:
        sides = zip((ours, theirs), self._rows, strict=True)
        return np.stack([side.facts["checksum"][rows] for side, rows in sides])


def _side(round: RawRound) -> _Side:
    facts = _joined(round.tensors, _facts)
    outline = facts["outline"].tobytes(), _joined(round.ops, _op_outlines).tobytes()
    return _Side(outline, facts, _joined(round.tensors, _sketches))


def _joined(stretches: list[Stretch], derive: Any) -> NDArray[Any]:
    parts = [batch.derived(derive)[rows] for batch, rows in stretches]
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])


def _op_outlines(batch: pa.RecordBatch) -> NDArray[np.int64]:
    # A kernel's arguments hold sizes, which change with the tokens.
    is_module = batch["kernel"].is_null().to_numpy(zero_copy_only=False)
    outlines: NDArray[np.int64] = hashes(batch, ("path", "kernel", "phase", "error"))
    return outlines + np.where(is_module, hashes(batch, ("arguments",)), 0)


def _facts(batch: pa.RecordBatch) -> NDArray[Any]:
    def numbers(name: str) -> NDArray[Any]:
        return batch[name].fill_null(0).to_numpy()  # type: ignore[no-any-return]

    def is_there(name: str) -> NDArray[np.bool_]:
        return batch[name].is_valid().to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]

    facts = np.empty(batch.num_rows, _FACTS)
    facts["shape"], facts["checksum"] = hashes(batch, ("shape",)), numbers("checksum")
    # Parameters that change are followed from round to round.
    facts["outline"] = hashes(batch, ("path", "role", "name", "argument", "dtype"))
    facts["outline"] += np.where(is_there("name"), facts["checksum"], 0)
    facts["norm"] = numbers("l2_norm")
    is_finite = numbers("nan_count") + numbers("inf_count") == 0
    facts["is_plain"] = is_finite & (numbers("min") > HIGHEST_MASK) & is_there("sketch")
    facts["has_values"] = is_there("payload")
    return facts


def _sketches(batch: pa.RecordBatch) -> NDArray[np.float64]:
    column = batch["sketch"]
    present: NDArray[np.float64] = column.flatten().to_numpy().reshape(-1, SKETCH_SIZE)
    if not column.null_count:
        return present
    sketches = np.zeros((len(column), SKETCH_SIZE))
    sketches[column.is_valid().to_numpy(zero_copy_only=False)] = present
    return sketches
