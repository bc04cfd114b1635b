"""Another tool's workload file as a run. Such a file lists rank 0's events, and sizes of groups."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from opscope.errors import InputError
from opscope.formats.foreign import foreign_manifest, foreign_record
from opscope.store.events import COMPUTE, TRANSFERS, Event, members_text, ranks_in
from opscope.store.run import RunFolder
from opscope.store.workloads import KIND, event_batch


@dataclass
class Listing:
    source_format: str
    world_size: int | None = None
    events: list[Event] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # For the manifest: what the file says that no event holds.
    facts: dict[str, Any] = field(default_factory=dict)
    _front: tuple[int, ...] = ()
    _running: list[int] = field(default_factory=list)

    def add(self, event: Event, blocks: bool = True) -> None:
        """The next event waits for one that `blocks`; the next step waits for all."""
        number = len(self.events)
        if self.events and self.events[-1].step != event.step:
            self._front, self._running = (*self._front, *self._running), []
        # Neither format has dtypes. AICB sends everything as bf16.
        sent = "uint8" if (event.bytes or 0) % 2 else "bfloat16"
        dtype = None if event.op == COMPUTE else sent
        self.events.append(event._replace(dtype=dtype, event=number, after=self._front))
        if blocks:
            self._front = (number,)
        else:
            self._running.append(number)


def members_with_rank_0(group: str, size: int | None, sizes: Mapping[str, int]) -> str | None:
    """Both tools order ranks by tp, ep, dp and pp, fastest first. `sizes` are the known groups'."""
    if size is None:
        return None
    tp, world = sizes.get("tp", 1), sizes.get("world", size)
    stage_size = max(1, world // sizes.get("pp", size))
    strides = {
        **dict.fromkeys(("cp", "ep", "dp"), tp),
        "expert_dp": tp * sizes.get("ep", 1),
        "pp": stage_size,
        "embedding": max(1, world - stage_size),
    }
    stride = strides.get(group, 1)
    return members_text(range(0, size * stride, stride))


def world_around(assumed: int | None, replica_size: int) -> int | None:
    """A file that does not state its world has the one assumed, if its groups tile that.

    Otherwise it has two replicas, so that data parallelism still sends something.
    """
    return assumed and (2 * replica_size if assumed % replica_size else assumed)


def bare_word(name: str, also: str = "") -> str:
    """Neither format has quoting, and a spreadsheet would run what starts like a formula."""
    return re.sub(rf"^[=+@-]|[^\w.+@=/#{also}-]", "_", name)


class ListedWorkload(RunFolder):
    """It has rank 0, and gives any other rank the same events in that rank's own groups."""

    def __init__(self, file: Path, listing: Listing) -> None:
        self.folder = file
        self._listing = listing
        events = listing.events
        if not events:
            raise InputError(f"{file}: it holds no computation and no collective; add some rows")
        notices = listing.notices
        if unsized := sorted({e.group for e in events if e.group and e.members is None}):
            notices.append(f"the file does not say how many ranks are in {' or '.join(unsized)}")
        is_timed = any(event.duration_ns is not None for event in events if event.op != COMPUTE)
        about = {"source": "imported", "world_size": listing.world_size}
        about |= {"steps": events[-1].step + 1}
        self.manifest = foreign_manifest(listing.source_format, []) | {
            "kind": KIND,
            "numbers": {"events": "measured" if is_timed else "predicted"},
            "workload": about | {"source_format": listing.source_format} | listing.facts,
        }

    def ranks(self) -> list[int]:
        return [0]

    def rank_record(self, rank: int) -> dict[str, Any]:
        return foreign_record(rank, None, self._listing.notices, [])

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if table == "events":
            events = self._listing.events
            batch = event_batch([self._moved(e, rank) for e in events] if rank else events, rank)
            yield batch.select(columns) if columns else batch

    def _moved(self, event: Event, rank: int) -> Event:
        members = ranks_in(event.members or "0")
        if len(members) == 1 or not isinstance(members, range):
            own = event.members and str(rank)
            return event._replace(members=own, peer=None if event.peer is None else rank)
        position = rank // members.step % len(members)
        if position and event.group in ("pp", "embedding"):
            raise InputError(
                f"{self.folder}: it has one stage of a pipeline, and rank {rank} is in another; "
                "make the whole pipeline with `opscope comm generate`"
            )
        first = rank - position * members.step
        moved = range(first, first + members.stop, members.step)
        peer = event.peer
        if peer is not None:
            turn = position if event.op in TRANSFERS else 0
            peer = moved[(peer // members.step + turn) % len(members)]
        return event._replace(members=members_text(moved), peer=peer)
