"""Tensors' bytes, in safetensors shards that are each named for their first payload's number.

The safetensors library is not used to write them because it wants a torch or NumPy tensor of a
dtype that it knows, and we hold a snapshot's raw bytes.
"""

import bisect
import json
import os
import struct
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.store.budget import Budget

_SHARD_BYTES = 8 << 20
_SHARD_TENSORS = 1000
_QUEUE_BYTES = 256 << 20

SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

Snapshot = bytes | memoryview


class _Shard:
    def __init__(self, first: int) -> None:
        self.first = first
        self.header: dict[str, Any] = {}
        self.snapshots: list[Snapshot] = []
        self.size_bytes = 0

    def add(self, snapshot: Snapshot, dtype: str, shape: Sequence[int]) -> int:
        number = self.first + len(self.snapshots)
        known = SAFETENSORS_DTYPES.get(dtype)
        self.header[str(number)] = {
            "dtype": known or "U8",
            "shape": shape if known else [len(snapshot)],
            "data_offsets": (self.size_bytes, self.size_bytes + len(snapshot)),
        }
        self.snapshots.append(snapshot)
        self.size_bytes += len(snapshot)
        return number

    def write(self, folder: Path) -> None:
        header = json.dumps(self.header, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / ".partial"
        try:
            with partial.open("wb", buffering=0) as file:
                _write_all(file.fileno(), [struct.pack("<Q", len(header)), header, *self.snapshots])
            partial.replace(folder / f"{self.first:09}.safetensors")
        finally:
            partial.unlink(missing_ok=True)


def _write_all(descriptor: int, parts: list[Snapshot]) -> None:
    # In one call where possible: after each, this thread takes the GIL from the model's.
    rest = deque(parts)
    while rest:
        written = os.writev(descriptor, list(rest))
        while rest and written >= len(rest[0]):
            written -= len(rest.popleft())
        if written:
            rest[0] = memoryview(rest[0])[written:]


class PayloadWriter:
    """Writes in the background. A failure there is raised by the next `add` or `flush`."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder = folder
        self._budget = budget
        self._changed = threading.Condition()
        self._filling = _Shard(0)
        self._queue: deque[_Shard] = deque()
        self._error: Exception | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._drain, name="opscope-writer", daemon=True)
        self._thread.start()

    def add(self, snapshot: Snapshot, dtype: str, shape: Sequence[int]) -> int:
        """Queue bytes that nobody will change, and return their payload number."""
        self._budget.spend(len(snapshot))
        with self._changed:
            shard = self._filling
            number = shard.add(snapshot, dtype, shape)
            if shard.size_bytes >= _SHARD_BYTES or len(shard.snapshots) >= _SHARD_TENSORS:
                self._seal()
                while sum(queued.size_bytes for queued in self._queue) > _QUEUE_BYTES:
                    self._changed.wait()
                self._raise_failure()
            return number

    def flush(self) -> None:
        """Return once everything added so far is in its file."""
        with self._changed:
            self._seal()
            end = self._filling.first
            while self._queue and self._queue[0].first < end:
                self._changed.wait()
            self._raise_failure()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _seal(self) -> None:
        if self._closed:
            raise ValueError("the run is closed")
        if self._filling.snapshots:
            self._queue.append(self._filling)
            self._filling = _Shard(self._filling.first + len(self._filling.snapshots))
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            try:
                if not self._error:
                    self._queue[0].write(self._folder)
            except Exception as error:
                self._error = error
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()


class PayloadReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._firsts: list[int] = []
        self._last_read: tuple[Path | None, int, dict[str, Any]] = (None, 0, {})

    def read(self, number: int) -> NDArray[np.uint8]:
        try:
            return self._read(number)
        except (OSError, LookupError, ValueError, TypeError, struct.error) as error:
            raise InputError(
                f"{self._folder}: payload {number} is missing or damaged ({error!r}); "
                "copy the whole run folder again"
            ) from error

    def _read(self, number: int) -> NDArray[np.uint8]:
        # A run that is still being recorded may have gained shards.
        if not self._firsts or number > self._firsts[-1]:
            self._firsts = sorted(int(file.stem) for file in self._folder.glob("*.safetensors"))
        first = self._firsts[bisect.bisect_right(self._firsts, number) - 1]
        file = self._folder / f"{first:09}.safetensors"
        file_bytes = file.stat().st_size

        last_file, data_start, header = self._last_read
        if file != last_file:
            with file.open("rb") as stream:
                (header_bytes,) = struct.unpack("<Q", stream.read(8))
                header = json.loads(stream.read(min(header_bytes, file_bytes)))
            data_start = 8 + header_bytes
            self._last_read = file, data_start, header

        begin, end = header[str(number)]["data_offsets"]
        if not 0 <= begin <= end <= file_bytes - data_start:
            raise ValueError(f"{file.name} is cut short")
        return np.fromfile(file, np.uint8, count=end - begin, offset=data_start + begin)
