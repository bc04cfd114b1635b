"""A row for each op of a round, with its threads' times summed: llama.cpp's graph profile."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opscope.ops.identity import place_name
from opscope.timing.columns import Integers, integers, mapped, mapped_text
from opscope.timing.passes import Pass
from opscope.timing.reader import Chunk, Reader

TENSOR_COLUMNS = ("input_shapes", "input_dtypes", "output_shapes", "output_dtypes")
_SPAN_COLUMNS = ("node", "name", "state", "start_ns", "end_ns", "overhead_ns", *TENSOR_COLUMNS)
_TIMING_COLUMNS = ("thread", "fork_ns", "start_ns", "sync_ns", "end_ns", "overhead_ns")


def node_tables(
    reader: Reader, takes: Callable[[Pass], bool]
) -> Iterator[tuple[Pass, pa.RecordBatch]]:
    """Yield the rows of the passes that it `takes`. A long pass comes in several pieces."""

    def read(table: str, rank: int, columns: tuple[str, ...]) -> Iterator[Chunk]:
        for chunk in reader.read(table, rank, columns):
            taken = mapped(lambda n: takes(reader.passes[n]), chunk.pass_)
            if "state" in columns:
                taken &= ~chunk.has("state", "round")
            if taken.any():
                yield chunk.where(taken)

    is_ggml = reader.rounds.runtime != "pytorch"
    for rank in reader.store.ranks():
        sums = _ThreadSums(read("timings", rank, _TIMING_COLUMNS))
        for chunk in read("spans", rank, _SPAN_COLUMNS):
            rows = _nodes(chunk, sums, is_ggml)
            starts = np.flatnonzero(np.diff(chunk.pass_, prepend=-1))
            for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
                yield reader.passes[chunk.pass_[start]], rows.slice(start, end - start)


def dims_text(rows: pa.RecordBatch) -> pa.Array:
    """Return `4096:4096:1:1 x 4096:2:1:1 -> 4096:2:1:1` for each row of `spans`."""

    def shapes(column: pa.Array) -> pa.Array:
        each = pc.binary_join(column.flatten().cast(pa.list_(pa.string())), ":")
        each = pc.if_else(pc.equal(each, ""), "scalar", each).fill_null("?")
        ends = np.cumsum(integers(pc.list_value_length(column)))
        return pa.ListArray.from_arrays(pa.array(np.append(0, ends), pa.int32()), each)

    return _arrow_between(shapes(rows["input_shapes"]), shapes(rows["output_shapes"]))


def types_text(rows: pa.RecordBatch) -> pa.Array:
    return _arrow_between(rows["input_dtypes"], rows["output_dtypes"])


def op_names(rows: pa.RecordBatch) -> pa.Array:
    return mapped_text(_op_name, rows["path"], rows["kernel"], rows["call"])


@functools.lru_cache(maxsize=1 << 15)
def _op_name(path: str, kernel: str | None, call: int) -> str:
    return place_name(path, kernel) + (f"#{call}" if call else "")


def _arrow_between(inputs: pa.Array, outputs: pa.Array) -> pa.Array:
    sides = (pc.binary_join(side, " x ").fill_null("") for side in (inputs, outputs))
    return pc.utf8_trim_whitespace(pc.binary_join_element_wise(*sides, " -> "))


def _nodes(chunk: Chunk, sums: "_ThreadSums", is_ggml: bool) -> pa.RecordBatch:
    rows, ran = chunk.rows, chunk.has("state", "ran")
    proc, sync, caller = sums.of(integers(rows["op"]), ran)
    span = integers(rows["end_ns"]) - integers(rows["start_ns"]) - integers(rows["overhead_ns"])
    # In PyTorch the caller also works before, between and after the op's regions.
    if not is_ggml:
        proc = proc + np.maximum(span - caller, 0)
    proc = np.where(ran, np.where(caller > 0, proc, span), 0)

    return pa.record_batch(
        {
            "node": integers(rows["node"]),
            "op": rows["kernel"].fill_null("module"),
            "state": rows["state"],
            "proc_ns": proc,
            "sync_ns": sync,
            "total_ns": proc + sync,
            "dims": dims_text(rows),
            "types": types_text(rows),
            "name": rows["name"].fill_null("") if is_ggml else op_names(rows),
        }
    )


class _ThreadSums:
    """Reads `timings` only as far ahead as is needed to find the ops that are asked for."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._waiting = np.zeros((4, 0), np.int64)  # op, proc, sync and the caller's time

    def of(self, ops: Integers, ran: NDArray[np.bool_]) -> Integers:
        while not np.isin(ops[ran], self._waiting[0]).all():
            if (chunk := next(self._chunks, None)) is None:
                break
            self._waiting = np.hstack([self._waiting, self._times(chunk.rows)])
        is_asked = np.isin(self._waiting[0], ops)
        asked, self._waiting = self._waiting[:, is_asked], self._waiting[:, ~is_asked]
        order = np.argsort(ops)
        position = order[np.searchsorted(ops, asked[0], sorter=order)]
        return np.array([np.bincount(position, ns, len(ops)) for ns in asked[1:]], np.int64)

    @staticmethod
    def _times(rows: pa.RecordBatch) -> Integers:
        start, sync, end = (integers(rows[name]) for name in ("start_ns", "sync_ns", "end_ns"))
        own, fork = integers(rows["overhead_ns"]), integers(rows["fork_ns"], -1)
        whole = end - np.where(fork < 0, start, fork) - own
        caller = np.where(integers(rows["thread"]) == 0, whole, 0)
        return np.stack([integers(rows["op"]), sync - start - own, end - sync, caller])
