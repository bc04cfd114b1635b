"""The record that one pass over a tensor yields, and the statistics that follow from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SKETCH_SIZE = 32

# The bytes of `Summary` in native/summary.h.
SUMMARY = np.dtype(
    [(name, "i8") for name in ("checksum", "count", "nan_count", "pos_inf_count", "neg_inf_count")]
    + [(name, "f8") for name in ("min", "max", "sum", "abs_sum", "square_sum")]
    + [("sketch", "f8", (SKETCH_SIZE,))]
)

# Stands for a tensor whose values could not be read; its count is -1.
UNREAD = np.array([0, -1], "i8").tobytes().ljust(SUMMARY.itemsize, b"\0")


def statistics(summaries: Sequence[bytes]) -> dict[str, np.ma.MaskedArray[Any, Any]]:
    """Turn summaries into columns, masked where a statistic does not exist."""
    records = np.frombuffer(b"".join(summaries), SUMMARY)
    unread = records["count"] < 0
    inf_count = records["pos_inf_count"] + records["neg_inf_count"]
    finite_count = records["count"] - records["nan_count"] - inf_count
    none_finite = finite_count <= 0

    def column(values: NDArray[Any], mask: NDArray[np.bool_]) -> np.ma.MaskedArray[Any, Any]:
        return np.ma.MaskedArray(np.ascontiguousarray(values), mask)

    return {
        "min": column(records["min"], none_finite),
        "max": column(records["max"], none_finite),
        "mean": column(records["sum"] / np.maximum(finite_count, 1), none_finite),
        "l1_norm": column(records["abs_sum"], unread),
        "l2_norm": column(np.sqrt(records["square_sum"]), unread),
        "nan_count": column(records["nan_count"], unread),
        "inf_count": column(inf_count, unread),
        "neg_inf_count": column(records["neg_inf_count"], unread),
        "checksum": column(records["checksum"], unread),
        "sketch": column(records["sketch"], unread.repeat(SKETCH_SIZE)),
    }
