"""Each layer's time, from a run's `timings`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from opscope.store.run import RunFolder


@dataclass(frozen=True)
class LayerTimes:
    """Means over the rounds, without opscope's own time. Layers are in order of first call."""

    rounds: int
    by_layer_ns: dict[str, float]
    total_ns: float


def layer_times(store: RunFolder, layers: Collection[str]) -> LayerTimes:
    table = store.table("timings").sort_by([("rank", "ascending"), ("start_ns", "ascending")])
    by_layer: Counter[str] = Counter()
    total_ns = 0
    # A call that ends before the outermost one of its round has, ran inside it.
    busy_until_ns: dict[tuple[int, int], int] = {}
    for row in table.to_pylist():
        duration_ns = row["end_ns"] - row["start_ns"] - row["overhead_ns"]
        if row["path"] in layers:
            by_layer[row["path"]] += duration_ns
        round = row["rank"], row["round"]
        if row["end_ns"] > busy_until_ns.get(round, 0):
            busy_until_ns[round] = row["end_ns"]
            total_ns += duration_ns
    rounds = len(busy_until_ns)
    means = {path: duration_ns / rounds for path, duration_ns in by_layer.items()}
    return LayerTimes(rounds, means, total_ns / max(rounds, 1))
