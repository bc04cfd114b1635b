"""The magnitudes that a watch noted, by layer."""

import pyarrow as pa
import pyarrow.compute as pc

from opscope.ops.unit import units_from
from opscope.store.run import RunFolder


def layer_peaks(store: RunFolder, rank: int) -> pa.Table:
    """Return the kernels' `phase`, `round` and `output_peak`, with their layer's as the `path`."""
    table = store.table("peaks", ["path", "phase", "round", "rank", "output_peak"])
    table = table.filter(pc.equal(table["rank"], rank))
    units = units_from(store.rank_record(rank)["model"])

    def layer_of(path: str) -> str:
        holders = units[path].lineage() if path in units else ()
        return next((unit.path for unit in holders if unit.level == "layer"), path)

    paths = pc.unique(table["path"])
    layers = pa.array(map(layer_of, paths.to_pylist()), pa.string())
    return table.set_column(0, "path", layers.take(pc.index_in(table["path"], paths)))
