"""What differs between two calls of an op, other than the values of their tensors."""

import functools
import json
import math
from typing import Any, NamedTuple

from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor


class Change(NamedTuple):
    name: str
    reference: Any
    candidate: Any

    @property
    def is_number(self) -> bool:
        """Flags and sizes often differ harmlessly. A real number, such as eps, does not."""
        values = self.reference, self.candidate
        return float in map(type, values) and {int, float}.issuperset(map(type, values))

    def __str__(self) -> str:
        name = f"argument {self.name}" if self.name.isdecimal() else self.name
        return f"{name} is {json.dumps(self.candidate)}, not {json.dumps(self.reference)}"


@functools.lru_cache(maxsize=1024)
def scalars_in(arguments: str | None) -> dict[str, Any]:
    try:
        found = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def changed_scalars(ours: StoredOp, theirs: StoredOp) -> list[Change]:
    """List the arguments and attributes that both have with different values, numbers first."""
    if ours.arguments == theirs.arguments:
        return []
    mine, others = scalars_in(ours.arguments), scalars_in(theirs.arguments)
    changes = (Change(name, value, others[name]) for name, value in mine.items() if name in others)
    return sorted(filter(_matters, changes), key=lambda change: not change.is_number)


def _matters(change: Change) -> bool:
    if change.is_number:
        is_mask = max(change.reference, change.candidate) <= -1e4
        return not is_mask and not math.isclose(change.reference, change.candidate, rel_tol=1e-6)
    return change.reference != change.candidate and change.name not in ("dtype", "device")


def is_recorded_alike(reference: StoredRound, candidate: StoredRound) -> bool:
    """If so, a module or a row that one has and the other lacks did not happen there."""
    ours, theirs = scalars_in(reference.settings), scalars_in(candidate.settings)
    depths = [settings.get("depth") == "layer" for settings in (ours, theirs)]
    is_same = all(ours.get(key) == theirs.get(key) for key in ("only", "runtime", "save_child"))
    return bool(ours and theirs) and is_same and depths[0] == depths[1]


def counterpart_of_maker(match: Match, pair: Pair) -> StoredOp | None:
    return pair.maker and match.counterparts_near(pair.candidate).get(pair.maker)


def one_sided(rows: list[StoredTensor], op: StoredOp | None, role: str) -> list[StoredTensor]:
    return [row for row in rows if row.op is op and row.role == role]


def has_direct_evidence(match: Match, pair: Pair) -> bool:
    theirs = counterpart_of_maker(match, pair)
    if pair.maker is None or theirs is None:
        return False
    if any(change.is_number for change in changed_scalars(pair.maker, theirs)):
        return True
    # A fused or a quantised module lacks parameters too, but then it lacks them all.
    kept = any(row.name for row in theirs.tensors) and pair.maker.type == theirs.type
    return kept and bool(one_sided(match.reference_only, pair.maker, "parameter"))
