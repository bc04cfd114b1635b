"""Joins a run's values and times into one row per layer."""

from pathlib import Path

from opscope.ops.identity import path_name
from opscope.report.inspection import Inspection, Layer
from opscope.store.run import RunFolder
from opscope.timing.shares import layer_times
from opscope.values.overview import layer_outputs

_VALUE_FIELDS = ("shape", "dtype", "min", "max", "l2_norm", "nan_count", "inf_count")


def read_inspection(folder: Path, title: str) -> Inspection:
    store = RunFolder(folder)
    models = (store.rank_record(rank)["model"] for rank in store.ranks())
    types = {u["path"]: u["type"] for model in models for u in model if u["level"] == "layer"}
    times, outputs = layer_times(store, types), layer_outputs(store)
    layers = [
        Layer(
            name=path_name(path),
            path=path,
            type=types[path],
            duration_ns=duration_ns,
            share=duration_ns / max(times.total_ns, 1),
            # A layer may return no tensor.
            **{field: getattr(outputs.get(path), field, None) for field in _VALUE_FIELDS},
        )
        for path, duration_ns in times.by_layer_ns.items()
    ]
    return Inspection(folder, title, times.rounds, times.total_ns, layers, store.notices())
