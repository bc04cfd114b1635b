"""Which entry a wait is for. Nothing here keeps a collective's tensors alive for long."""

import threading
import weakref

import torch.distributed as dist
from torch import Tensor

from opscope.comm.recording.calls import Call
from opscope.torch_private.memory import storage_id

_MAX_STORAGES = 4096


class Pending:
    def __init__(self) -> None:
        # With the entry, the group of a receive that anyone in it may answer.
        self._by_work: weakref.WeakKeyDictionary[dist.Work, tuple[int, dist.ProcessGroup | None]]
        self._by_work = weakref.WeakKeyDictionary()
        # A functional collective is waited for through its result.
        self._by_storage: dict[int, int] = {}
        self._newest = threading.local()

    def add(self, number: int, call: Call, work: dist.Work | None) -> None:
        # Held until the caller has it, or pybind would give them another object for it.
        self._newest.work = work
        if work is not None:
            is_open = call.op == "recv" and call.peer is None
            self._by_work[work] = number, call.group if is_open else None
        if call.is_async:
            if len(self._by_storage) > _MAX_STORAGES:
                self._by_storage = dict(list(self._by_storage.items())[_MAX_STORAGES // 2 :])
            self._by_storage.update((storage_id(tensor), number) for tensor in call.outputs)

    def let_go(self) -> None:
        self._newest.work = None

    def take_work(self, work: dist.Work) -> tuple[list[int], dist.ProcessGroup | None]:
        self.let_go()
        found = self._by_work.pop(work, None)
        return ([], None) if found is None else ([found[0]], found[1])

    def take_tensor(self, tensor: Tensor) -> list[int]:
        self.let_go()
        number = self._by_storage.pop(storage_id(tensor), None)
        return [] if number is None else [number]
