"""The tables of a run. docs/format.md explains each column."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

FORMAT_NAME = "opscope-run"
FORMAT_VERSION = 1

_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()

IDENTITY = {
    "path": _TEXT,
    "kernel": _TEXT,
    "phase": _TEXT,
    "round": _COUNT,
    "call": _COUNT,
    "rank": _COUNT,
}

_COLUMNS = {
    "tensors": {
        **IDENTITY,
        "role": _TEXT,
        "index": _COUNT,
        "name": _TEXT,
        "dtype": _TEXT,
        "shape": pa.list_(_COUNT),
        "min": _NUMBER,
        "max": _NUMBER,
        "mean": _NUMBER,
        "l1_norm": _NUMBER,
        "l2_norm": _NUMBER,
        "nan_count": _COUNT,
        "inf_count": _COUNT,
        "neg_inf_count": _COUNT,
        "checksum": _COUNT,
        "sketch": pa.list_(_NUMBER),
        "argument": _TEXT,
        "device": _TEXT,
        "note": _TEXT,
        "op": _COUNT,
        "payload": _COUNT,
        "view": pa.list_(_COUNT),
    },
    "ops": {
        **IDENTITY,
        "op": _COUNT,
        "parent": _COUNT,
        "type": _TEXT,
        "id": _TEXT,
        "execution": _COUNT,
        "arguments": _TEXT,
        "source": _TEXT,
        "error": _TEXT,
    },
    "rounds": {
        "root": _TEXT,
        "round": _COUNT,
        "rank": _COUNT,
        "first_op": _COUNT,
        "stage": _TEXT,
        "device": _COUNT,
        "thread": _TEXT,
        "time": pa.timestamp("us", tz="UTC"),
        "settings": _TEXT,
    },
    "timings": {
        **IDENTITY,
        "thread": _COUNT,
        "start_ns": _COUNT,
        "sync_ns": _COUNT,
        "end_ns": _COUNT,
        "overhead_ns": _COUNT,
        "op": _COUNT,
        "region": _COUNT,
        "fork_ns": _COUNT,
        "inner_wait_ns": _COUNT,
        "inner_barriers": _COUNT,
    },
    "spans": {
        **IDENTITY,
        "op": _COUNT,
        "node": _COUNT,
        "layer": _TEXT,
        "name": _TEXT,
        "state": _TEXT,
        "backend": _TEXT,
        "start_ns": _COUNT,
        "end_ns": _COUNT,
        "overhead_ns": _COUNT,
        "input_shapes": pa.list_(pa.list_(_COUNT)),
        "input_dtypes": pa.list_(_TEXT),
        "output_shapes": pa.list_(pa.list_(_COUNT)),
        "output_dtypes": pa.list_(_TEXT),
        "flops": _COUNT,
        "moved_bytes": _COUNT,
        "memory_bytes": _COUNT,
    },
    "stats": {
        "path": _TEXT,
        "tensor": _TEXT,
        "stat": _TEXT,
        "step": _COUNT,
        "rank": _COUNT,
        "value": _NUMBER,
        "name": _TEXT,
    },
    "harms": {
        "path": _TEXT,
        "gemm": _TEXT,
        "output_error": _NUMBER,
        "gradient_error": _NUMBER,
        "is_estimated": pa.bool_(),
        "is_kept": pa.bool_(),
    },
    "peaks": {**IDENTITY, "input_peak": _NUMBER, "output_peak": _NUMBER},
    "events": {
        "rank": _COUNT,
        "op": _TEXT,
        "path": _TEXT,
        "phase": _TEXT,
        "name": _TEXT,
        "group": _TEXT,
        "members": _TEXT,
        "dtype": _TEXT,
        "bytes": _COUNT,
        "peer": _COUNT,
        "send_splits": pa.list_(_COUNT),
        "recv_splits": pa.list_(_COUNT),
        "kind": _TEXT,
        "flops": _COUNT,
        "moved_bytes": _COUNT,
        "gemm": pa.list_(_COUNT),
        "saved_bytes": _COUNT,
        "duration_ns": _COUNT,
        "state": _TEXT,
        "start_ns": _COUNT,
        "end_ns": _COUNT,
        "event": _COUNT,
        "after": pa.list_(_COUNT),
        "step": _COUNT,
        "micro_batch": _COUNT,
    },
}

SCHEMAS = {
    name: pa.schema(columns, metadata={"numbers": "measured"}) for name, columns in _COLUMNS.items()
}


def batch_of(table: str, columns: Mapping[str, Any]) -> pa.RecordBatch:
    schema = SCHEMAS[table]
    return pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)
