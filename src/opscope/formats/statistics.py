"""Our columns of statistics, from a tensor's bytes or from the four that msProbe reports."""

import math
from collections.abc import Mapping, Sequence

from opscope.formats.foreign import Row
from opscope.kernels.summary import statistics

STATISTIC_COLUMNS = frozenset(statistics([]))


def with_statistics(rows: Sequence[Row], summaries: Mapping[int, bytes]) -> list[Row]:
    """Return the rows, with the statistics replaced at each position that has a summary."""
    measured = list(rows)
    columns = {name: c.tolist() for name, c in statistics(list(summaries.values())).items()}
    for nth, position in enumerate(summaries):
        measured[position] = rows[position] | {name: c[nth] for name, c in columns.items()}
    return measured


def finite_statistics(
    largest: float | None,
    smallest: float | None,
    mean: float | None,
    norm: float | None,
    has_nan: bool,
) -> Row:
    """Keep what statistics in which Inf and NaN took part say of the finite values."""
    given = {"max": largest, "min": smallest, "mean": mean, "l2_norm": norm}
    negative = int(smallest == -math.inf)
    counts = {
        "nan_count": int(has_nan),
        "inf_count": int(largest == math.inf) + negative,
        "neg_inf_count": negative,
    }
    finite = {name: v for name, v in given.items() if v is not None and math.isfinite(v)}
    note = "counts of NaN and Inf are lower bounds" if any(counts.values()) else None
    return finite | counts | {"note": note}
