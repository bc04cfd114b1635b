"""Writes the rows of statistic.csv."""

import math
import re
from pathlib import Path

from opscope.formats.atb.dtypes import BY_NAME, UNDEFINED
from opscope.formats.atb.layout import ROOT, Row
from opscope.formats.atb.placed import PlacedTensor

COLUMNS = (
    *("Device and PID", "Execution Count", "Op Name", "Op Type", "Op Id", "Input/Output", "Index"),
    *("Dtype", "Format", "Shape", "Max", "Min", "Mean", "Norm", "Tensor Path"),
)
HEADER = f"{','.join(COLUMNS)}\n".encode()
MISSING = "N/A"
_NO_STATISTICS = ",".join([MISSING] * 4)


def csv_rows(folder: Path, tensors: list[PlacedTensor], task: str) -> bytes:
    """Format the rows of tensors that are in the round folder `folder`."""
    process, execution = folder.parts[-2:]
    # The file is unquoted. Readers only use the part of a path from the root folder on.
    is_plain = str(folder).isprintable() and not re.search(r'[,;"]', str(folder))
    prefix = str(folder) if is_plain else f"{ROOT}/data/{process}/{execution}"
    lines = []
    for row, _, op, slot in tensors:
        place = op.place
        lines.append(
            f"{process},{execution},{place.name},{place.type},{place.id},{slot.side},{slot.number},"
            f"{BY_NAME.get(row['dtype'], UNDEFINED).atb_name},nd,"
            f"{'x'.join(map(str, row['shape']))},"
            f"{_NO_STATISTICS if task == 'tensor' else _statistics(row)},"
            f"{MISSING if task == 'statistics' else f'{prefix}/{slot.file}'}\n"
        )
    return "".join(lines).encode()


def _statistics(row: Row) -> str:
    """Turn our statistics, of the finite values, into ATB's, in which Inf and NaN take part."""
    if row["l2_norm"] is None and not (row["nan_count"] or row["inf_count"]):
        return _NO_STATISTICS
    largest, smallest, mean, norm = row["max"], row["min"], row["mean"], row["l2_norm"]
    if row["inf_count"]:
        negative = row["neg_inf_count"]
        infinities = [-math.inf] * (negative > 0) + [math.inf] * (row["inf_count"] > negative)
        extremes = [value for value in (largest, smallest) if value is not None] + infinities
        largest, smallest, mean, norm = max(extremes), min(extremes), sum(infinities), math.inf
    if row["nan_count"]:
        mean = norm = math.nan
    if largest is None or smallest is None:  # Max and Min skip NaN, and there was nothing else.
        largest = smallest = math.nan

    if row["dtype"].startswith("complex"):  # Ours are of the real and imaginary parts together.
        return f"{MISSING},{MISSING},{MISSING},{norm}"
    if row["dtype"].startswith(("int", "uint", "bool")):
        return f"{largest:.0f},{smallest:.0f},{mean},{norm}"
    return f"{largest},{smallest},{mean},{norm}"
