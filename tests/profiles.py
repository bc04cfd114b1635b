"""Profiles that are built by hand, so that every time in them is known."""

import json
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa

from opscope.store.schema import SCHEMAS
from opscope.store.writer import RunWriter

US = 1000


@dataclass
class Op:
    """Times are in microseconds. A region is a (wake-up, work, inner wait) for each thread."""

    path: str
    kernel: str
    serial: float = 0
    regions: tuple = ()
    phase: str = "forward"
    columns: dict = field(default_factory=dict)


class Builder:
    """Between two ops pass 1 us of the model's own code and 2 us of opscope's."""

    def __init__(self, folder, runtime="pytorch", threads=2):
        self.writer = RunWriter(folder, "profile", 1 << 40)
        self.settings = {"runtime": runtime, "threads": threads}
        self.now, self.ops, self.rounds = 5_000_000, 0, 0

    def round(self, ops, stage="prefill", root="", number=None, **settings):
        self.rows = {"timings": [], "spans": []}
        self.moment = {"round": self.rounds if number is None else number, "rank": self.writer.rank}
        self.rounds = self.moment["round"] + 1
        for phase in dict.fromkeys(op.phase for op in ops):
            start, calls = self.now, Counter()
            of_phase = [op for op in ops if op.phase == phase]
            for node, op in enumerate(of_phase):
                self.now += 3 * US
                self._op(op, node, calls[op.path, op.kernel])
                calls[op.path, op.kernel] += 1
            whole = {"path": root, "phase": phase, "call": 0, "state": "round"}
            times = {"start_ns": start, "end_ns": self.now, "overhead_ns": 2 * US * len(of_phase)}
            self.rows["spans"].append(self.moment | whole | times)
        facts = {"root": root, "stage": stage, "settings": json.dumps(self.settings | settings)}
        self.rows["rounds"] = [self.moment | facts]
        self.writer.commit(
            {n: pa.RecordBatch.from_pylist(r, SCHEMAS[n]) for n, r in self.rows.items()}
        )
        return self

    def close(self, peaks=None):
        self.writer.close("complete")
        if peaks:
            file = self.writer.folder / "manifest.json"
            found = {self.settings["threads"]: {"flops_per_s": peaks[0], "bytes_per_s": peaks[1]}}
            file.write_text(json.dumps(json.loads(file.read_text()) | {"machine_peaks": found}))
        return self.writer.folder

    def _op(self, op, node, call):
        identity = {"path": op.path, "kernel": op.kernel, "phase": op.phase, "call": call}
        identity |= self.moment | {"op": self.ops}
        start, timings = self.now, self.rows["timings"]
        self.ops += 1
        self.now += round(op.serial * US)
        if not op.regions and op.columns.get("state", "ran") == "ran":
            instants = {"start_ns": start, "sync_ns": self.now, "end_ns": self.now}
            timings.append(identity | instants | {"thread": 0})
        for region, threads in enumerate(op.regions):
            fork = self.now
            self.now += round(max(map(sum, threads)) * US)
            for thread, times in enumerate(threads):
                row = {"thread": thread, "region": region, "fork_ns": fork, "end_ns": self.now}
                row["start_ns"] = fork + round(times[0] * US)
                row["sync_ns"] = fork + round(sum(times) * US)
                timings.append(identity | row | {"inner_wait_ns": round(times[2] * US)})
        layer = ".".join(op.path.split(".")[: 2 if op.path.startswith("blocks") else 1])
        span = {"node": node, "layer": layer, "state": "ran", "backend": "cpu", "overhead_ns": 0}
        span |= {"start_ns": start, "end_ns": self.now}
        self.rows["spans"].append(identity | span | op.columns)


def even(work, threads=2):
    return (((0, work / threads, 0),) * threads,)


def model_ops(scale=1):
    """A round of 10 + 2 * (110 + 20) us in ops."""
    tensors = {
        "input_shapes": [[4, 8], [8, 16]],
        "input_dtypes": ["float32", "float32"],
        "output_shapes": [[4, 16]],
        "output_dtypes": ["float32"],
    }
    ops = [Op("embed", "aten.embedding", serial=10 * scale, columns={"memory_bytes": 100})]
    for block in range(2):
        cost = {"flops": 1_100_000, "moved_bytes": 220_000, "memory_bytes": 1000 * (block + 1)}
        region = (0, 96 * scale, 4 * scale), (10 * scale, 50 * scale, 0)
        ops.append(
            Op(f"blocks.{block}.mlp", "aten.mm", 10 * scale, (region,), columns=tensors | cost)
        )
        ops.append(Op(f"blocks.{block}.norm", "aten.mul", serial=20 * scale))
    return ops
