"""Reads the file that libopscope_ggml.so writes for each process (native/ggml/spool.c)."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The structs of native/ggml/, in this machine's byte order.
_HEADER = struct.Struct("=3q")
_FRAME = struct.Struct("=2I")
_PLACE = struct.Struct("=i")
_NODE = struct.Struct("=28si")
_TENSOR = struct.Struct("=128s16s4qqQ")
_FACTS = struct.Struct("=4q6i" + "32s" * 16)
_SAMPLE = np.dtype(
    [
        ("node", "i4"),
        ("thread", "u2"),
        ("state", "u1"),
        ("backend", "u1"),
        *((name, "i8") for name in ("start_ns", "sync_ns", "end_ns", "inner_wait_ns")),
        ("inner_barriers", "u4"),
        ("wake_ns", "u4"),
    ]
)
_PLAN_RECORD, _ROUND_RECORD, _NOTICE_RECORD = 1, 2, 3
_STAGES = (None, "prefill", "decode")
RAN, FUSED, UNEXPLAINED = range(3)
CPU_BACKEND = 0


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]  # ggml's four axes, the innermost first
    size_bytes: int
    address: int


class GraphNode(NamedTuple):
    op: str
    result: Tensor
    sources: list[Tensor]


class SpooledRound(NamedTuple):
    # Rounds of the same graph have the same list, not just an equal one.
    nodes: list[GraphNode]
    samples: NDArray[np.void]
    start_ns: int
    end_ns: int
    overhead_ns: int
    unix_ns: int
    caller: int
    threads: int
    stage: str | None
    is_warm_up: bool
    backends: tuple[str, ...]


class Spool:
    def __init__(self, file: Path) -> None:
        self._file = file
        with file.open("rb") as source:
            header = source.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        self.pid, self.dropped_events, self.error_number = _HEADER.unpack(header)
        self.notices: list[str] = []  # Those that `rounds` has passed so far.

    def rounds(self) -> Iterator[SpooledRound]:
        """Yield every round that was written whole."""
        plans: dict[int, list[GraphNode]] = {}
        for kind, record in self._records():
            if kind == _PLAN_RECORD:
                plans[_PLACE.unpack_from(record)[0]] = list(_nodes_in(record))
            elif kind == _ROUND_RECORD:
                yield _round_in(record, plans)
            elif kind == _NOTICE_RECORD:
                self.notices.append(c_string(record))

    def _records(self) -> Iterator[tuple[int, bytes]]:
        with self._file.open("rb") as source:
            source.seek(_HEADER.size)
            while len(frame := source.read(_FRAME.size)) == _FRAME.size:
                kind, size_bytes = _FRAME.unpack(frame)
                if len(record := source.read(size_bytes)) == size_bytes:
                    yield kind, record


def c_string(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _nodes_in(record: bytes) -> Iterator[GraphNode]:
    offset = _PLACE.size
    while offset < len(record):
        op, source_count = _NODE.unpack_from(record, offset)
        start = offset + _NODE.size
        offset = start + (1 + source_count) * _TENSOR.size
        result, *sources = (
            Tensor(c_string(name), c_string(dtype), tuple(shape), size_bytes, address)
            for name, dtype, *shape, size_bytes, address in _TENSOR.iter_unpack(
                record[start:offset]
            )
        )
        yield GraphNode(c_string(op), result, sources)


def _round_in(record: bytes, plans: dict[int, list[GraphNode]]) -> SpooledRound:
    start_ns, end_ns, overhead_ns, unix_ns, *numbers = _FACTS.unpack_from(record)
    plan, caller, threads, stage, is_warm_up, count, *backends = numbers
    return SpooledRound(
        plans[plan],
        np.frombuffer(record, _SAMPLE, offset=_FACTS.size),
        start_ns,
        end_ns,
        overhead_ns,
        unix_ns,
        caller,
        threads,
        _STAGES[stage],
        bool(is_warm_up),
        tuple(map(c_string, backends[:count])),
    )
