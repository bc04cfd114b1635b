"""A rank's rows of the table `events`."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.comm.steady import steady_step
from opscope.store.events import Event
from opscope.store.schema import SCHEMAS


def rows_in(batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Of two rows for one event, the later is the newer."""
    rows = pa.Table.from_batches(batches, SCHEMAS["events"])
    events = rows["event"].to_numpy()
    if (np.diff(events) > 0).all():
        return rows
    _, from_the_end = np.unique(events[::-1], return_index=True)
    return rows.take(len(events) - 1 - from_the_end)


def steady_rows(rows: pa.Table) -> tuple[int | None, pa.Table]:
    """Return the steady step and its rows, or all of them if there is no step."""
    steps = pc.unique(rows["step"]).to_pylist()
    step = steady_step(steps)
    return step, rows.filter(pc.equal(rows["step"], step)) if steps[1:] else rows


def numbers(rows: pa.Table, column: str) -> NDArray[np.float64]:
    """What is not known is NaN."""
    return np.array(rows[column].cast(pa.float64(), safe=False).to_numpy())


def distinct(rows: pa.Table, columns: Sequence[str]) -> tuple[list[Event], NDArray[np.int64]]:
    """List the events that differ in these columns as they first occur, and which each row is."""
    which = np.zeros(len(rows), np.int64)
    for column in columns:
        codes = _codes(rows[column].combine_chunks())
        which = _codes(pa.array(which * (codes.max(initial=0) + 1) + codes))
    _, firsts = np.unique(which, return_index=True)
    chosen = rows.select(columns).take(firsts).to_pylist()
    return [Event(**{"op": ""} | fields) for fields in chosen], which


def _codes(values: pa.Array) -> NDArray[np.int64]:
    return np.asarray(values.dictionary_encode(null_encoding="encode").indices, np.int64)
