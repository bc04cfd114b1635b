"""A long table as a grid of layers by round, step or rank, small enough to draw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.ops.identity import path_name
from opscope.report.page.cards import Axis, Heat, Series

_MOST_COLUMNS, _MOST_LINES, _MOST_HEAT_ROWS = 160, 32, 256


@dataclass(frozen=True)
class Grid:
    along: str
    names: list[str]
    columns: list[int]
    # NaN where there is no finite value.
    values: NDArray[np.float64]
    note: str

    def lines(self) -> tuple[list[Series], str]:
        shown = self._thinned(_MOST_LINES)
        lines = []
        for name, row in zip(shown.names, shown.values, strict=True):
            at = np.flatnonzero(~np.isnan(row))
            lines.append(Series(name, [self.columns[i] for i in at], row[at].tolist(), names=name))
        return lines, shown.note

    def heat(self, title: str, colour: Axis, note: str = "") -> Heat:
        shown = self._thinned(_MOST_HEAT_ROWS)
        return Heat(
            title=title,
            note=f"{note} {shown.note}".strip(),
            x=Axis(self.along, "count"),
            columns=self.columns,
            rows=shown.names,
            names=shown.names,
            values=shown.values.tolist(),
            colour=colour,
        )

    def _thinned(self, most: int) -> "Grid":
        if len(self.names) <= most:
            return self
        peaks = np.nan_to_num(np.abs(self.values)).max(axis=1)
        kept = np.sort(np.argsort(-peaks, kind="stable")[:most])
        said = f"Of {len(self.names):,} layers, the {most} with the largest values are drawn."
        names = [self.names[index] for index in kept]
        return replace(self, names=names, values=self.values[kept], note=f"{self.note} {said}")


def grid_of(table: pa.Table, paths: Sequence[str], along: str, value: str) -> Grid:
    """Each cell is the value of greatest magnitude that falls in it, so that no spike is lost."""
    present = set(pc.unique(table["path"]).to_pylist())
    paths = [path for path in paths if path in present]
    rows = pc.index_in(table["path"], pa.array(paths, pa.string())).to_numpy()
    moments, positions = np.unique(table[along].to_numpy(), return_inverse=True)
    width = max(1, -(-len(moments) // _MOST_COLUMNS))
    columns = moments[::width].tolist()

    values = table[value].to_numpy()
    values = np.where(np.isfinite(values), values, np.nan)
    least = np.full((len(paths), len(columns)), np.nan)
    most = least.copy()
    np.fmin.at(least, (rows, positions // width), values)
    np.fmax.at(most, (rows, positions // width), values)
    note = f"Aggregated: each {width:,} {along}s are drawn as their extreme." if width > 1 else ""
    extremes = np.where(-least > most, least, most)
    return Grid(along, list(map(path_name, paths)), columns, extremes, note)


def spans_decades(values: NDArray[np.float64]) -> bool:
    """Whether a log scale shows them better, and can show them all."""
    known = values[~np.isnan(values)]
    return bool(known.size and known.min() > 0 and known.max() > 30 * known.min())
