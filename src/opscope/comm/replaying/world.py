"""This process among the ranks of a replay: their store, their groups and their one clock."""

import json
import os
import platform
from collections.abc import Callable, Iterable
from datetime import timedelta
from time import perf_counter_ns
from typing import Any

import torch
import torch.distributed as dist

from opscope.errors import InputError
from opscope.store.events import members_text, ranks_in
from opscope.store.host_memory import free_host_bytes
from opscope.store.launch import current_launch, local_rank

# Its stores are public, but hidden from type checkers.
_stores: Any = dist
_CLOCK_ROUNDS = 8
# The watch ends a replay that is stuck, and knows better than the backend who is to blame.
_NEVER = timedelta(days=1)


class World:
    def __init__(self, device_type: str | None, store_file: str | None, timeout_s: float) -> None:
        """The ranks meet at `store_file` or, as under torchrun, where the environment says."""
        launch = current_launch()
        self.rank, self.size = launch.rank, launch.world_size
        self.device = _device(device_type)
        self.backend = "nccl" if self.device.type == "cuda" else "gloo"
        self._groups: dict[str, Any] = {}
        self._decisions = 0
        store = _meet(store_file, timedelta(seconds=timeout_s))
        store.set_timeout(_NEVER)
        self._store = _stores.PrefixStore(f"opscope/{launch.token}", store)
        self.watch_store = _stores.PrefixStore(f"opscope/{launch.token}/watch", store.clone())

    def take_device(self) -> None:
        """Each thread has a current GPU of its own, so call this in the one that replays."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def memory(self) -> tuple[str, int]:
        """Name where this rank's buffers go, and say how many bytes are free there."""
        if self.device.type == "cuda":
            return f"{platform.node()} {self.device}", torch.cuda.mem_get_info(self.device)[0]
        return platform.node(), free_host_bytes()

    def decide(self, offer: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        """Have rank 0 judge what every rank offers. All get its answer, or the same InputError."""
        self._decisions += 1
        keys = [f"{self._decisions}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], _outcome(offer))
        if self.rank == 0:
            answer = _outcome(lambda: judge([_value(self._store.get(key)) for key in keys]))
            self._store.set(f"{self._decisions}/answer", answer)
        try:
            return _value(self._store.get(f"{self._decisions}/answer"))
        except InputError:
            # Rank 0 may hold the store, so it is the last to leave.
            self._store.set(f"told/{self.rank}", "")
            if self.rank == 0:
                self._store.wait([f"told/{rank}" for rank in range(self.size)])
            raise

    def connect(self, groups: Iterable[str]) -> dict[str, Any]:
        """Every rank names all the groups, in the same order, and gets its own."""
        if not dist.is_initialized():
            dist.init_process_group(
                self.backend,
                store=self._store,
                rank=self.rank,
                world_size=self.size,
                timeout=_NEVER,
            )
            self._groups[members_text(range(self.size))] = dist.group.WORLD
        for members in groups:
            if members not in self._groups:
                ranks = list(ranks_in(members))
                group = self._groups[members] = dist.new_group(ranks, timeout=_NEVER)
                # NCCL connects a group at its first call, in which all must take part.
                if self.rank in ranks:
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return self._groups

    def line_up(self) -> int:
        """Wait for all ranks, and return how far this one's clock is ahead of rank 0's."""
        leads_ns, trips_ns = [], []
        # This one lasts until the last rank arrives, which says nothing about the clocks.
        dist.all_reduce(arrived := torch.zeros(1, device=self.device))
        arrived.item()
        for _ in range(_CLOCK_ROUNDS):
            before_ns = perf_counter_ns()
            told = torch.tensor([0 if self.rank else before_ns], device=self.device)
            dist.all_reduce(told)
            theirs_ns, after_ns = int(told.item()), perf_counter_ns()
            leads_ns.append(after_ns - theirs_ns)
            trips_ns.append(after_ns - before_ns)
        # No call ends before rank 0 has begun it. If that is all the lead, it is the same clock.
        return 0 if 0 <= min(leads_ns) <= max(trips_ns) * 2 else min(leads_ns) - min(trips_ns)

    def send_bytes(self, content: bytes) -> None:
        """To rank 0."""
        dist.send(torch.tensor([len(content)], device=self.device), 0)
        dist.send(torch.frombuffer(bytearray(content), dtype=torch.uint8).to(self.device), 0)

    def receive_bytes(self, rank: int) -> bytes:
        size = torch.tensor([0], device=self.device)
        dist.recv(size, rank)
        content = torch.empty(int(size.item()), dtype=torch.uint8, device=self.device)
        dist.recv(content, rank)
        return content.cpu().numpy().tobytes()

    def disconnect(self) -> None:
        self._groups.clear()
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def _meet(store_file: str | None, timeout: timedelta) -> Any:
    if store_file is not None:
        return _stores.FileStore(store_file)
    try:
        return next(_stores.rendezvous("env://", timeout=timeout))[0]
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"the ranks did not all meet ({str(error).splitlines()[0]}); "
            "check MASTER_ADDR and MASTER_PORT, or raise --timeout"
        ) from None


def _device(wanted: str | None) -> torch.device:
    count = torch.cuda.device_count()
    if wanted == "cpu" or (wanted is None and not count):
        return torch.device("cpu")
    ranks_here = max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), local_rank() + 1)
    if ranks_here > count:
        raise InputError(
            f"NCCL needs a GPU for each rank, and this machine has {count} for {ranks_here}; "
            "launch fewer ranks, or give --device cpu"
        )
    return torch.device("cuda", local_rank())


def _outcome(compute: Callable[[], Any]) -> str:
    try:
        return json.dumps({"value": compute()})
    except InputError as error:
        return json.dumps({"error": str(error)})


def _value(outcome: bytes) -> Any:
    fields = json.loads(outcome)
    if "error" in fields:
        raise InputError(fields["error"])
    return fields["value"]
