"""A profile as tracks: rounds, layers and ops on the caller's, and each thread's waits."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.formats.perfetto import Slices, Track
from opscope.store.run import RunFolder
from opscope.timing import regions
from opscope.timing.choice import layer_name
from opscope.timing.columns import Integers, integers, mapped, mapped_text
from opscope.timing.ledger import is_device
from opscope.timing.nodes import TENSOR_COLUMNS, dims_text, op_names, types_text
from opscope.timing.reader import Chunk, Reader

_SPAN_COLUMNS = ("state", "layer", "name", "backend", "start_ns", "end_ns", *TENSOR_COLUMNS)


def timeline(reader: Reader) -> Iterator[Track | Slices]:
    for rank, origin_ns in origins_ns(reader.store).items():
        yield from _RankTimeline(reader, rank, origin_ns).events()


def origins_ns(store: RunFolder) -> dict[int, int]:
    """Return the instant that is 0 for each rank with a span. Those of one host share its clock."""
    hosts = {rank: store.rank_record(rank).get("host") for rank in store.ranks()}
    firsts = {rank: ns for rank in hosts if (ns := _first_instant(store, rank)) is not None}
    return {
        rank: min(ns for other, ns in firsts.items() if hosts[other] == hosts[rank])
        for rank in firsts
    }


def pass_title(reader: Reader, pass_: int) -> str:
    _, round, part, _ = reader.passes[pass_]
    name = reader.rounds.title(part.stage, part.phase)
    return f"round {round}: {name}{' (warm-up)' * part.is_warm_up}"


def _first_instant(store: RunFolder, rank: int) -> int | None:
    firsts = (pc.min(b["start_ns"]).as_py() for b in store.batches("spans", rank, ["start_ns"]))
    return min((ns for ns in firsts if ns is not None), default=None)


class _RankTimeline:
    def __init__(self, reader: Reader, rank: int, origin_ns: int) -> None:
        self._reader, self._rank, self._origin_ns = reader, rank, origin_ns
        self._tracks: dict[tuple[str, str], int] = {}

    def events(self) -> Iterator[Track | Slices]:
        for chunk in self._whole_passes():
            yield from self._ops(chunk)
        for chunk in self._reader.read("timings", self._rank, regions.COLUMNS, having="region"):
            yield from self._threads(chunk)
        has_callers = len({caller for caller, _ in self._tracks}) > 1
        for (caller, name), number in self._tracks.items():
            title = f"{name} of {caller}" if has_callers else name
            yield Track(self._rank + 1, f"rank {self._rank}", number, title)

    def _whole_passes(self) -> Iterator[Chunk]:
        """Hold a chunk's last stretch back for the next, so that no round is drawn in pieces."""
        held: Chunk | None = None
        for chunk in self._reader.read("spans", self._rank, _SPAN_COLUMNS):
            chunk = chunk.where(chunk.has("state", "ran"))
            if held is not None:
                numbers = (np.concatenate(pair) for pair in zip(held[1:], chunk[1:], strict=True))
                chunk = Chunk(pa.concat_batches([held.rows, chunk.rows]), *numbers)
            if len(chunk.rows):
                is_last = np.logical_and.accumulate(chunk.pass_[::-1] == chunk.pass_[-1])[::-1]
                held = None if is_last.all() else chunk.where(is_last)
                yield chunk if held is None else chunk.where(~is_last)
        if held is not None:
            yield held

    def _ops(self, chunk: Chunk) -> Iterator[Slices]:
        def track_of(pass_: int, backend: str | None) -> int:
            return self._track(pass_, str(backend) if is_device(backend) else "thread 0")

        track = mapped(track_of, chunk.pass_, chunk.rows["backend"])
        order = np.lexsort((integers(chunk.rows["start_ns"]), track))
        rows, pass_, track = chunk.rows.take(order), chunk.pass_[order], track[order]
        start, end = integers(rows["start_ns"]), integers(rows["end_ns"])
        layer = mapped_text(layer_name, rows["layer"])

        # A round or a layer is drawn around each stretch of its ops, so that the slices nest.
        is_new = (np.diff(track, prepend=-1) != 0) | (np.diff(pass_, prepend=-1) != 0)
        titles = mapped_text(partial(pass_title, self._reader), pass_)
        for category, names in (("round", titles), ("layer", layer)):
            is_new[1:] |= pc.not_equal(names[1:], names[:-1]).to_numpy(zero_copy_only=False)
            first = np.flatnonzero(is_new)
            last_end = np.maximum.reduceat(end, first)
            yield self._slices(category, track[first], names.take(first), start[first], last_end)

        details = {"op": op_names(rows), "name": rows["name"], "backend": rows["backend"]}
        details |= {"dims": dims_text(rows), "types": types_text(rows)}
        yield self._slices("op", track, rows["kernel"].fill_null("module"), start, end, **details)

    def _threads(self, chunk: Chunk) -> Iterator[Slices]:
        rows = chunk.rows
        thread = integers(rows["thread"])
        track = mapped(lambda pass_, n: self._track(pass_, f"thread {n}"), chunk.pass_, thread)
        start, sync, end = (integers(rows[name]) for name in ("start_ns", "sync_ns", "end_ns"))
        fork = integers(rows["fork_ns"], -1)
        fork = np.where(fork < 0, start, fork)

        # The caller's track has the op already.
        of_workers = np.flatnonzero(thread > 0)
        if len(of_workers):
            workers = rows.take(of_workers)
            bounds, names = (
                (fork[of_workers], end[of_workers]),
                workers["kernel"].fill_null("module"),
            )
            yield self._slices("op", track[of_workers], names, *bounds, op=op_names(workers))
        steps = {"wake-up": (fork, start), "work": (start, sync), "barrier wait": (sync, end)}
        for name, (first, last) in steps.items():
            kept = np.flatnonzero(last > first)
            inner = {"inner_wait_ns": rows["inner_wait_ns"].take(kept)} if name == "work" else {}
            category, names = "work" if name == "work" else "wait", pa.repeat(name, len(kept))
            yield self._slices(category, track[kept], names, first[kept], last[kept], **inner)

    def _slices(
        self,
        category: str,
        track: Integers,
        names: pa.Array,
        start_ns: Integers,
        end_ns: Integers,
        /,
        **details: pa.Array,
    ) -> Slices:
        bounds = start_ns - self._origin_ns, end_ns - self._origin_ns
        return Slices(category, self._rank + 1, track, names, *bounds, details)

    def _track(self, pass_: int, name: str) -> int:
        """Number from 1, like the processes: Perfetto takes 0 for the kernel's idle task."""
        caller = self._reader.passes[pass_].facts.caller
        return self._tracks.setdefault((caller, name), len(self._tracks) + 1)
