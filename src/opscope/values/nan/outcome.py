"""What a watched run came to: its first origin, and how magnitudes grew on the way there."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from opscope.ops.identity import Namer, OpId
from opscope.store.run import RunFolder
from opscope.values.nan.origin import OUTSIDE, Origin, read_origins

_RECENT_SHOWN, _EARLIER_SHOWN = 5, 3
# Growth from next to nothing, as of a moment that starts at zero, says little.
_FLOOR, _NOTABLE_GROWTH = 1.0, 2.0

_Series = dict[int, float | None]


@dataclass(frozen=True)
class Trend:
    """An op's largest finite magnitude in each of the outcome's `growth_rounds`."""

    op: str
    role: str
    peaks: list[float | None]


@dataclass(frozen=True)
class Outcome:
    folder: Path
    rounds: int
    ranks: int
    # False if watching stopped before the program did.
    is_complete: bool
    notices: list[str]
    origin: Origin | None = None
    # What other ranks found, no earlier.
    others: list[str] = field(default_factory=list)
    growth_rounds: list[int] = field(default_factory=list)
    growth: list[Trend] = field(default_factory=list)


def outcome_of(store: RunFolder) -> Outcome | None:
    """Return None for a run in which no model was watched."""
    records = [r for r in map(store.rank_record, store.ranks()) if "watched_rounds" in r]
    origins = read_origins(store.folder)
    if not records and not origins:
        return None
    rounds, growth = _growth(store, origins[0]) if origins else ([], [])
    return Outcome(
        folder=store.folder,
        rounds=max((record["watched_rounds"] for record in records), default=0),
        ranks=len(records),
        is_complete=all(record["status"] == "complete" for record in records),
        notices=store.notices(),
        origin=origins[0] if origins else None,
        others=[origin.name for origin in origins[1:]],
        growth_rounds=rounds,
        growth=growth,
    )


def _growth(store: RunFolder, origin: Origin) -> tuple[list[int], list[Trend]]:
    own = origin.op._replace(round=0, rank=0)
    inputs: _Series = {}
    outputs: dict[OpId, _Series] = {}
    for batch in store.batches("peaks", origin.rank):
        for row in batch.to_pylist():
            op = OpId(row["path"], row["kernel"], row["phase"], call=row["call"])
            if row["round"] <= origin.moment[0]:
                outputs.setdefault(op, {})[row["round"]] = row["output_peak"]
                if op == own:
                    inputs[row["round"]] = row["input_peak"]

    kept = sorted({round for series in outputs.values() for round in series})
    earlier, recent = kept[:-_RECENT_SHOWN], kept[-_RECENT_SHOWN:]
    rounds = earlier[:: math.ceil(len(earlier) / _EARLIER_SHOWN) or 1] + recent
    chosen = [(own, "input", inputs), (own, "output", outputs.pop(own, {}))]
    for area in ("forward", "backward", OUTSIDE):
        factors = {op: _factor(s, rounds) for op, s in outputs.items() if _area(op) == area}
        fastest = max(factors, key=factors.__getitem__, default=None)
        if fastest is not None and factors[fastest] >= _NOTABLE_GROWTH:
            chosen.append((fastest, "output", outputs[fastest]))
    return rounds, [
        Trend(Namer([op]).name(op), role, [series.get(round) for round in rounds])
        for op, role, series in chosen
        if any(series.get(round) is not None for round in rounds)
    ]


def _area(op: OpId) -> str:
    return OUTSIDE if op.path == OUTSIDE else op.phase


def _factor(series: _Series, rounds: list[int]) -> float:
    peaks = [peak for round in rounds if (peak := series.get(round)) is not None]
    return max(peaks[-2:]) / max(peaks[0], _FLOOR) if len(peaks) > 1 else 0.0
