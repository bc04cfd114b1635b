"""A dump's totals and its rows, for the terminal."""

from opscope.messages import counted, printable, size_text
from opscope.report import text
from opscope.values.listing import Listing, Row
from opscope.values.overview import Totals


def render_totals(totals: Totals) -> list[str]:
    where = printable(text.short_path(totals.folder))
    if not totals.ops:
        return [f"No op was recorded in {where}."]
    ranks = f" on {totals.ranks} ranks" if totals.ranks > 1 else ""
    first = totals.first_non_finite
    return [
        f"{where}: {counted(totals.tensors, 'tensor')} of {counted(totals.ops, 'op')} in "
        f"{counted(totals.rounds, 'round')}{ranks}, {size_text(totals.size_bytes)}"
        + (", stopped early." if totals.stopped_early else "."),
        f"The first output with NaN or +Inf is {first}" if first else "No output has NaN or +Inf.",
    ]


def render_listing(listing: Listing) -> list[str]:
    rows = [
        [
            row["op"],
            _tensor_label(row),
            text.shape(row["shape"]),
            row["dtype"] or "-",
            *(text.number(row[name]) for name in ("min", "max", "mean", "l2_norm")),
            text.non_finite(row["nan_count"], row["inf_count"]),
        ]
        for row in listing.rows
    ]
    header = ["op", "tensor", "shape", "dtype", "min", "max", "mean", "norm", "NaN/Inf"]
    more = ["There are more rows; narrow them with --only, or raise --limit."]
    return [*text.table(header, rows, left_columns=4), *(more if listing.has_more else [])]


def _tensor_label(row: Row) -> str:
    key = row["name"] or row["argument"]
    label = f"{row['role']} {row['index']}" + (f" {key}" if key and not key.isdecimal() else "")
    return f"{label} ({row['note']})" if row["note"] else label
