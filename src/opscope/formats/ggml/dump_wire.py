"""Our end of the socket that native/ggml/dump.h describes."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.formats.ggml.names import plain_name
from opscope.formats.ggml.spool import c_string

_GRAPH = struct.Struct("=4i64s4096s")
_TENSOR = struct.Struct("=128s32s16s4q64s10i")
_VALUES = struct.Struct("=qq")
_END = -1
_DTYPES = {
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


class Tensor(NamedTuple):
    name: str
    op: str  # empty for a leaf
    type: str  # ggml's, as "f16" or "q8_0"
    sizes: tuple[int, ...]  # ggml's four, the innermost first
    params: bytes
    sources: tuple[int, ...]

    @property
    def is_quantised(self) -> bool:
        return self.type not in _DTYPES

    @property
    def dtype(self) -> str:
        """That of the values as they arrive."""
        return _DTYPES.get(self.type, "float32")

    def shape(self, axes: int = 1) -> tuple[int, ...]:
        """Return it in row-major order, with leading ones only to make up `axes`."""
        used = max((axis + 1 for axis, size in enumerate(self.sizes) if size != 1), default=0)
        return self.sizes[: max(used, axes)][::-1]


@dataclass(frozen=True)
class Graph:
    file: str  # that its weights are from, if it has any
    architecture: str
    sequence: int | None  # None if its tokens are of several
    is_restored: bool  # The sequence's cache has been replaced since its last graph.
    # Equal for as long as llama.cpp reuses the graph, which is for most decoding steps.
    description: bytes

    def tensors(self) -> list[Tensor]:
        """List its nodes in order, and then its leaves."""
        return [
            Tensor(
                plain_name(c_string(name)),
                c_string(op),
                c_string(type),
                tuple(numbers[:4]),
                numbers[4],
                tuple(source for source in numbers[5:] if source >= 0),
            )
            for name, op, type, *numbers in _TENSOR.iter_unpack(self.description)
        ]


class Wire:
    """Carries one graph. Its methods raise EOFError if the program does not finish that."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._count = 0

    def graph(self) -> Graph:
        header = self._read(_GRAPH.size).data
        _, self._count, sequence, is_restored, architecture, file = _GRAPH.unpack(header)
        return Graph(
            os.fsdecode(file.partition(b"\0")[0]),
            c_string(architecture),
            sequence if sequence >= 0 else None,
            bool(is_restored),
            self._read(self._count * _TENSOR.size).tobytes(),
        )

    def values(self, wanted: Collection[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield the bytes of the tensors with these numbers, as each is computed."""
        try:
            self._connection.sendall(bytes(index in wanted for index in range(self._count)))
        except ConnectionError:
            raise EOFError from None
        while True:
            index, size_bytes = _VALUES.unpack(self._read(_VALUES.size).data)
            if index == _END:
                return
            yield index, self._read(size_bytes)

    def _read(self, size_bytes: int) -> NDArray[Any]:
        data = np.empty(size_bytes, np.uint8)
        rest = data.data
        while rest:
            try:
                count = self._connection.recv_into(rest, 0, socket.MSG_WAITALL)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
