"""Writes one step of one rank as SimAI's workload text, and says what would not fit."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.formats.listed import bare_word
from opscope.formats.simai import FILLER_NS, FORWARD, INPUT_GRADIENT, OPS, POLICY, WEIGHT_GRADIENT
from opscope.messages import counted, size_text
from opscope.store.events import COMPUTE, TRANSFERS, Event, group_size, layer_of, taken_ns

# SimAI holds both in 32 bits. It hangs on a longer time, and aborts on a larger message.
_MAX_NS, _MAX_PIPELINE_BYTES = 2_000_000_000, 2**31 - 1
_NAMES = {ours: theirs for theirs, ours in OPS.items()}
_SUFFIXES = {"tp": "", "dp": "", "ep": "_EP", "expert_dp": "_DP_EP"}
_UPDATE_NS = 100


class _Cell(NamedTuple):
    duration_ns: int = 0
    collective: str = "NONE"
    size_bytes: int = 0


_Row = list[_Cell]  # one for each column


@dataclass
class _Stretch:
    """What a layer does for one micro-batch: two lists of rows, each in the order that it runs."""

    name: str
    forward: list[_Row] = field(default_factory=list)
    backward: list[_Row] = field(default_factory=list)

    def add(self, column: int, cell: _Cell) -> None:
        """A time joins the last row unless that would put it before the row's collective."""
        rows = self.forward if column == FORWARD else self.backward
        if not rows or not _has_room(rows[-1], column, cell):
            rows.append([_Cell()] * 3)
        rows[-1][column] = cell._replace(
            duration_ns=rows[-1][column].duration_ns + cell.duration_ns
        )

    def rows(self) -> Iterator[_Row]:
        """SimAI books a row's backward collective under its forward group, so pair like ones."""
        forward, backward = self.forward[::-1], list(self.backward)
        while forward and backward:
            is_ep = [_is_ep(rows[-1]) for rows in (forward, backward)]
            if is_ep[0] == is_ep[1]:
                yield [forward.pop()[FORWARD], *backward.pop()[INPUT_GRADIENT:]]
            else:
                yield (backward if is_ep[0] else forward).pop()
        yield from reversed(forward + backward)


def _has_room(row: _Row, column: int, cell: _Cell) -> bool:
    is_free = all(other.collective == "NONE" for other in row[column:])
    return is_free and row[column].duration_ns + cell.duration_ns <= _MAX_NS


def _is_ep(row: _Row) -> bool:
    return any(cell.collective.endswith("_EP") for cell in row[:WEIGHT_GRADIENT])


class SimaiText:
    """`about` is the manifest's `workload`."""

    def __init__(self, events: Sequence[Event], about: Mapping[str, Any]) -> None:
        self._events = events
        self._layout = about.get("job", {}).get("layout") or about.get("layout") or {}
        tp, ep, pp = (self._layout.get(axis) or self._busiest(axis) for axis in ("tp", "ep", "pp"))
        self.world_size: int | None = about.get("world_size")
        dp = self.world_size and self.world_size // (tp * pp)
        self._sizes = {"tp": tp, "ep": ep, "dp": dp, "expert_dp": dp and dp // ep, "pp": pp}
        self._lost: list[Event] = []
        self.rows = [(s.name, row) for s in self._stretches() for row in s.rows()]
        self.rows = self.rows or [("idle", [_Cell()] * 3)]

    def lines(self) -> Iterator[str]:
        batches = {event.micro_batch for event in self._events} - {None}
        settings = {
            "model_parallel_NPU_group": self._sizes["tp"],
            "ep": self._sizes["ep"],
            "pp": self._sizes["pp"],
            # AICB puts the layers of a stage here, with which SimAI all but drops the bubble.
            "vpp": self._layout.get("virtual_stages", 1),
            "ga": self._layout.get("micro_batches", len(batches) or 1),
            "all_gpus": self.world_size,
            "checkpoints": 0,
            "checkpoint_initiates": 0,
            "pp_comm": min(self._pipeline_bytes(), _MAX_PIPELINE_BYTES),
        }
        yield " ".join([POLICY, *(f"{k}: {v}" for k, v in settings.items() if v is not None)])
        yield str(len(self.rows))
        for name, row in self.rows:
            cells = (cell._replace(duration_ns=cell.duration_ns or FILLER_NS) for cell in row)
            word = bare_word(name) or "model"
            yield "\t".join(map(str, [word, -1, *itertools.chain(*cells), _UPDATE_NS]))

    def notes(self) -> list[str]:
        counts = Counter((event.op, event.group) for event in self._lost)
        sizes: Counter[tuple[str, str | None]] = Counter()
        for event in self._lost:
            sizes[event.op, event.group] += event.bytes or 0
        notes = [
            f"left out, as the format cannot hold it: {counted(count, op)} in {group}, "
            f"{size_text(sizes[op, group])}"
            for (op, group), count in counts.items()
        ]
        if early := sum(e.phase == "forward" and self._is_data_parallel(e) for e in self._events):
            notes.append(
                f"{counted(early, 'data-parallel collective')} moved from forward to the "
                "weight-gradient column, the only one for that group; the bytes are the same"
            )
        if any(map(_is_pipeline, self._events)):
            notes.append("the pipeline's sends became pp_comm, and its schedule SimAI's formula")
        if self._pipeline_bytes() > _MAX_PIPELINE_BYTES:
            notes.append(f"pp_comm was cut to {_MAX_PIPELINE_BYTES:,}, the most that SimAI reads")
        if any(event.send_splits or event.recv_splits for event in self._events):
            notes.append("uneven splits are lost: the format has only each collective's total")
        if not any(event.op == COMPUTE and taken_ns(event) for event in self._events):
            notes.append("there are no compute times; generate with --cluster or --comp_filepath")
        if self.world_size is None:
            notes.append("the number of ranks is not known; add all_gpus to the first line")
        return notes

    def _busiest(self, group: str) -> int:
        sizes: Counter[int] = Counter()
        for event in self._events:
            if event.group == group:
                sizes[group_size(event) or 1] += event.bytes or 0
        return max(sizes, key=sizes.__getitem__, default=1)

    def _pipeline_bytes(self) -> int:
        sizes = (event.bytes or 0 for event in self._events if _is_pipeline(event))
        return max(sizes, default=self._layout.get("pipeline_bytes", 0))

    def _group_for(self, event: Event) -> str | None:
        """A group fits if SimAI would give it the same size. It makes nonsense of a size of 1."""
        size = group_size(event)
        # Without TP and PP the world is dp, and with every expert in one place, so is expert_dp.
        names = [event.group or "", *(["dp"] if event.group in ("world", "expert_dp") else [])]
        for name in filter(_SUFFIXES.__contains__, names):
            if event.op in _NAMES and self._sizes[name] != 1 and size in (None, self._sizes[name]):
                return name
        return None

    def _is_data_parallel(self, event: Event) -> bool:
        return event.op != COMPUTE and self._group_for(event) in ("dp", "expert_dp")

    def _stretches(self) -> list[_Stretch]:
        """The top row's backward columns run last, so the optimiser goes there."""
        current = closing = _Stretch("optimizer")
        stretches = [closing]
        awaiting: dict[tuple[int | None, str], list[_Stretch]] = {}

        def key(event: Event) -> tuple[str, int | None, str]:
            phase = "backward" if event.phase == "recompute" else event.phase
            return phase, event.micro_batch, layer_of(event.path) or event.path

        for (phase, micro_batch, name), events in itertools.groupby(self._events, key):
            if phase == "optimizer":
                current = closing
            elif phase == "backward" and awaiting.get((micro_batch, name)):
                current = awaiting[micro_batch, name].pop()
            elif phase != "backward" or (current is closing and len(stretches) == 1):
                stretches.append(current := _Stretch(name))
                awaiting.setdefault((micro_batch, name), []).append(current)
            for event in events:
                self._place(event, current)
        return stretches

    def _place(self, event: Event, stretch: _Stretch) -> None:
        column = FORWARD if event.phase == "forward" else INPUT_GRADIENT
        if event.op == COMPUTE:
            column = WEIGHT_GRADIENT if event.kind == "weight_grad" else column
            whole, rest = divmod(taken_ns(event) or 0, _MAX_NS)
            for duration_ns in filter(None, [_MAX_NS] * whole + [rest]):
                stretch.add(column, _Cell(duration_ns))
        elif group := self._group_for(event):
            column = WEIGHT_GRADIENT if group in ("dp", "expert_dp") else column
            stretch.add(column, _Cell(0, _NAMES[event.op] + _SUFFIXES[group], event.bytes or 0))
        elif not _is_pipeline(event):
            self._lost.append(event)


def _is_pipeline(event: Event) -> bool:
    return event.op in TRANSFERS and event.group == "pp"
