"""Reads a tensor: its summary and, if asked, a snapshot of its bytes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.kernels import strided, torch_summary
from opscope.kernels.dense import as_bytes, as_numbers, densify
from opscope.kernels.strided import Memory, memory_of
from opscope.kernels.summary import UNREAD
from opscope.store.payloads import PayloadWriter, Snapshot
from opscope.torch_private.dispatcher import unobserved

# Snapshots wait on their accelerator until this much has gathered, or the round ends.
_MAX_DEFERRED_BYTES = 256 << 20


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """All but the values. Few are distinct, so rows share them."""

    torch_dtype: torch.dtype
    dtype: str
    shape: tuple[int, ...] | None
    device: str
    note: str | None
    view: tuple[int, ...] | None


@functools.lru_cache(maxsize=1 << 14)
def kind_of(
    dtype: torch.dtype,
    shape: tuple[int, ...] | None,
    device: object = "cpu",
    note: str | None = None,
    view: tuple[int, ...] | None = None,
) -> Kind:
    shape = None if shape is None else tuple(shape)
    return Kind(dtype, str(dtype).removeprefix("torch."), shape, str(device), note, view)


@dataclass(eq=False, slots=True)
class Memo:
    """Values that were met before, so that meeting them again costs less."""

    summaries: dict[int, bytes] = field(default_factory=dict)
    payloads: dict[tuple[bytes, torch.dtype], int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Deferred:
    """A summary that a device is still computing, and the payload that depends on it."""

    kind: Kind
    words: Tensor | None
    snapshot: Tensor | None
    memo: Memo
    summary: bytes = UNREAD
    payload: int | None = None


# Kind, summary and payload number; a Deferred can stand for either of the last two.
Reading = tuple[Kind, bytes | Deferred, int | Deferred | None]


class Tape(NamedTuple):
    """What `append_rows` needs to do `TensorReader.read` in C, wherever that is easy."""

    rows: list[Any]
    summaries: dict[int, bytes]
    payloads: dict[tuple[bytes, torch.dtype], int] | None  # None if no values are stored
    threads: int
    set_aside: bytes  # ranges of addresses that `read_slowly` must see, as pairs of uint64
    kind_of: Callable[[torch.dtype, tuple[int, ...]], Kind]
    read_slowly: Callable[[Tensor, Memory | None], Reading]


def unread(tensor: Tensor, note: str) -> Reading:
    shape = None if tensor.is_nested else tuple(map(int, tensor.shape))
    return kind_of(tensor.dtype, shape, tensor.device, note), UNREAD, None


class TensorReader:
    """Serves one round. It knows a repeated tensor by its checksum, which no write escapes."""

    def __init__(self, payloads: PayloadWriter) -> None:
        self.memo = Memo()
        self.has_deferred = False
        self._payloads = payloads
        self._threads = strided.thread_count()
        self._deferred: list[Deferred] = []
        self._deferred_bytes = 0

    def tape(self, rows: list[Any], store: bool) -> Tape:
        memo = self.memo

        def read_slowly(tensor: Tensor, memory: Memory | None) -> Reading:
            return self.read_at(tensor, memory, store, memo)

        payloads = memo.payloads if store else None
        return Tape(rows, memo.summaries, payloads, self._threads, b"", kind_of, read_slowly)

    def read(self, tensor: Tensor, store: bool) -> Reading:
        return self.read_at(tensor, memory_of(tensor), store, self.memo)

    def read_at(self, tensor: Tensor, memory: Memory | None, store: bool, memo: Memo) -> Reading:
        if memory is None:
            with unobserved():
                return self._read_unusual(tensor, store, memo)
        address, code, shape, strides = memory
        summary = strided.summarise(address, code, shape, strides, self._threads, memo.summaries)
        kind = kind_of(tensor.dtype, shape)
        if not store:
            return kind, summary, None
        payload = memo.payloads.get((summary, tensor.dtype))
        if payload is None and 0 not in shape:
            payload = self._store(strided.gather(*memory), kind, summary, memo)
        return kind, summary, payload

    def settle(self) -> None:
        """Fetch what the devices have computed. This is the only wait for them."""
        if not self._deferred:
            return
        waiting, self._deferred, self._deferred_bytes = self._deferred, [], 0
        by_device: dict[Any, list[tuple[Deferred, Tensor]]] = {}
        for deferred in waiting:
            if deferred.words is not None:
                by_device.setdefault(deferred.words.device, []).append((deferred, deferred.words))
        with unobserved():
            for pairs in by_device.values():
                records = torch.stack([words for _, words in pairs]).cpu().numpy()
                for (deferred, _), record in zip(pairs, records, strict=True):
                    deferred.summary, deferred.words = record.tobytes(), None
            for deferred in waiting:
                self._store_deferred(deferred)

    def _read_unusual(self, tensor: Tensor, store: bool, memo: Memo) -> Reading:
        try:
            dense, note = densify(tensor)
            if dense is None:
                return unread(tensor, note or "")
            numbers = as_numbers(dense)
        except (RuntimeError, TypeError) as error:  # A dtype or a subclass that torch cannot cast.
            return unread(tensor, f"unreadable: {str(error).splitlines()[0]}")

        kind = kind_of(dense.dtype, dense.shape, dense.device, note)
        snapshot = as_bytes(dense) if store and dense.numel() else None
        deferred = Deferred(kind, None, snapshot, memo)
        if (memory := memory_of(numbers)) is not None:
            deferred.summary = strided.summarise(*memory, self._threads, memo.summaries)
            self._store_deferred(deferred)
            return kind, deferred.summary, deferred.payload

        deferred.words = torch_summary.summarise(numbers)
        self.has_deferred = True
        self._deferred.append(deferred)
        self._deferred_bytes += 0 if snapshot is None else snapshot.numel()
        if self._deferred_bytes > _MAX_DEFERRED_BYTES:
            self.settle()
        return kind, deferred, deferred if store else None

    def _store_deferred(self, deferred: Deferred) -> None:
        snapshot, deferred.snapshot = deferred.snapshot, None
        if snapshot is None:
            return
        kind, memo = deferred.kind, deferred.memo
        deferred.payload = memo.payloads.get((deferred.summary, kind.torch_dtype))
        # uint64 is summarised as float64, which cannot tell its large values apart.
        if deferred.payload is None or kind.dtype == "uint64":
            deferred.payload = self._store(
                snapshot.cpu().numpy().data, kind, deferred.summary, memo
            )

    def _store(self, snapshot: Snapshot, kind: Kind, summary: bytes, memo: Memo) -> int:
        payload = self._payloads.add(snapshot, kind.dtype, kind.shape or ())
        memo.payloads[summary, kind.torch_dtype] = payload
        return payload
