"""Rebuilds rows of `ops` from `tensors`, which repeats each op's identity."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.store.schema import IDENTITY

TENSOR_COLUMNS = (*IDENTITY, "op")
Row = dict[str, Any]
_Place = tuple[str, str | None]


def rebuilt_ops(
    tensors: Iterable[pa.RecordBatch], present: NDArray[np.int64], model: list[Row]
) -> Iterator[list[Row]]:
    """Yield, a round at a time, the ops whose numbers are not `present`."""
    present = np.append(np.sort(present), -1)

    def lost_rows() -> Iterator[Row]:
        for batch in tensors:
            numbers = batch["op"].to_numpy()
            is_lost = present[np.searchsorted(present[:-1], numbers)] != numbers
            yield from batch.filter(is_lost).to_pylist()

    units = {unit["path"]: unit for unit in model}
    executions: Counter[_Place] = Counter()
    for _, rows in itertools.groupby(lost_rows(), lambda row: row["round"]):
        ops = sorted({row["op"]: row for row in rows}.values(), key=lambda row: row["op"])
        latest: dict[tuple[str, str], int] = {}
        for op in ops:
            unit = {} if op["kernel"] else units.get(op["path"], {})
            op |= {"type": op["kernel"] or unit.get("type"), "id": unit.get("id")}
            op |= {"parent": _parent(op, latest), "execution": _execution(op, executions)}
            op["arguments"] = "{}"
            if not op["kernel"]:
                latest[op["path"], op["phase"]] = op["op"]
        yield ops


def _parent(op: Row, latest: dict[tuple[str, str], int]) -> int | None:
    """Take the latest call to start among those of the modules that hold this op."""
    if op["phase"] == "backward":
        return None
    parts = op["path"].split(".") if op["path"] else []
    paths = (".".join(parts[:count]) for count in range(len(parts) + bool(op["kernel"])))
    return max(
        (latest[key] for path in paths if (key := (path, op["phase"])) in latest), default=None
    )


def _execution(op: Row, executions: Counter[_Place]) -> int | None:
    place = op["path"], op["kernel"]
    if op["phase"] == "forward":
        executions[place] += 1
        return executions[place] - 1
    # Backward meets a module's calls in reverse.
    execution = executions[place] - 1 - int(op["call"])
    return execution if execution >= 0 else None
