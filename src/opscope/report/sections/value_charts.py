"""The layers' values and gradients: by depth, by round and by rank."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.ops.identity import path_name
from opscope.report.page.cards import Axis, Card, Chart, Series
from opscope.report.sections.grids import grid_of, spans_decades
from opscope.values.digest import Digest

_MOST_LAYERS = 1000
NOUNS = {"forward": "Values", "backward": "Gradients"}
_TENSORS = {
    "forward": "each layer's first output",
    "backward": "the gradient of each layer's first output",
}
_PEAK = "largest magnitude"


def value_charts(digest: Digest) -> Iterator[Card]:
    tables = {phase: of_phase(digest.history, phase) for phase in NOUNS}
    tables = {phase: table for phase, table in tables.items() if pc.count(table["peak"]).as_py()}
    for phase, table in tables.items():
        if pc.count_distinct(table["path"]).as_py() > 1:
            yield _by_depth(phase, table, digest.layers)
    for phase, table in tables.items():
        if pc.count_distinct(table["round"]).as_py() > 1:
            yield _by_round(phase, table, digest.layers)
    for along in ("round", "rank"):
        for phase, table in tables.items():
            if pc.count_distinct(table[along]).as_py() > 1:
                grid = grid_of(table, digest.layers, along, "peak")
                colour = Axis(_PEAK, is_log=spans_decades(grid.values))
                title = f"{NOUNS[phase]} by layer and {along}"
                yield grid.heat(title, colour, "A gap was not recorded, or has no finite value.")


def of_phase(history: pa.Table, phase: str) -> pa.Table:
    return history.filter(pc.equal(history["phase"], phase))


def _by_depth(phase: str, table: pa.Table, layers: Sequence[str]) -> Chart:
    wanted = [("peak", "max"), ("rms", "mean"), ("strays", "sum")]
    found = {row["path"]: row for row in table.group_by("path").aggregate(wanted).to_pylist()}
    rows = [found[path] for path in layers if path in found]
    note = f"Of {_TENSORS[phase]}, over all rounds and ranks; the RMS is their mean."
    if (stride := -(-len(rows) // _MOST_LAYERS)) > 1:
        note += f" Aggregated: one layer in {stride} is drawn."
    rows = rows[::stride]
    names = [path_name(row["path"]) for row in rows]
    peaks, rms = ([row[column] for row in rows] for column in ("peak_max", "rms_mean"))
    series = [Series(_PEAK, names, peaks, names=names), Series("RMS", names, rms, names=names)]
    # One that holds nothing else has no height of its own.
    top = max(filter(None, peaks), default=1)
    if marks := {
        n: p or top for n, p, r in zip(names, peaks, rows, strict=True) if r["strays_sum"]
    }:
        series.append(Series("NaN or +Inf", [*marks], [*marks.values()], "star", names=[*marks]))
    is_log = spans_decades(np.array([value or None for value in peaks + rms], float))
    return Chart(
        title=f"{NOUNS[phase]} by depth",
        note=note,
        x=Axis("", "name"),
        y=Axis(is_log=is_log),
        series=series,
    )


def _by_round(phase: str, table: pa.Table, layers: Sequence[str]) -> Chart:
    grid = grid_of(table, layers, "round", "rms")
    lines, said = grid.lines()
    sizes = grid.values[grid.values > 0]
    if strays := table.filter(pc.greater(table["strays"], 0)).sort_by("round")[:1].to_pylist():
        at, name = strays[0]["round"], path_name(strays[0]["path"])
        lines.append(
            Series("first NaN or +Inf", [at], [sizes.max(initial=0)], "star", names=[name])
        )
    return Chart(
        title=f"{NOUNS[phase]} by round",
        note=f"A line for each layer: the greatest RMS of any call and rank. {said}".strip(),
        x=Axis("round", "count"),
        y=Axis("RMS", is_log=spans_decades(sizes)),
        series=lines,
    )
