"""Prefill, decode, forward and backward, each with its ops grouped as the reader asks."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from opscope.ops.identity import PHASES, path_name, place_name
from opscope.store.run import RunFolder
from opscope.timing.choice import BEYOND_THE_MODEL, Wanted, layer_name
from opscope.timing.columns import Integers, Numbers
from opscope.timing.ledger import LAST_CALL, Ledger, Line
from opscope.timing.passes import Part
from opscope.timing.reader import Reader

Grouping = Literal["kind", "layer", "module", "op"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
# With `serial`, which is what they leave, these add up to an op's time.
PARTS = ("work", "wake_up", "barrier", "inner_wait", "unseen")
_SUMMED = (*PARTS, "time", "calls", "flops", "bytes", "imbalance", "alone", "on_device")


class Groups(NamedTuple):
    names: list[str]
    means: dict[str, Numbers]  # per round, but for `memory`, which is the highest
    samples: Numbers  # each group's time in each sampled round


@dataclass(frozen=True)
class Pause:
    """Time per round in which no kernel ran, between two ops of the model."""

    time_ns: float
    after: str
    before: str


class Section:
    """The rounds of one stage and phase in which any wanted op ran."""

    def __init__(self, ledger: Ledger, part: Part) -> None:
        self.ledger, self.part = ledger, part
        self.name = ledger.reader.rounds.title(part.stage, part.phase)
        self.number = ledger.parts[part]
        self._lines = [line for line in ledger.lines if line.part == self.number]
        self.passes = _passes_with_ops(ledger, part)
        found = [ledger.reader.passes[n] for n in self.passes]
        # A model and its loss count as one round.
        rounds: dict[tuple[int, int], int] = {}
        self._round_of_pass = [rounds.setdefault((p.rank, p.round), len(rounds)) for p in found]
        self.rounds = list(rounds)
        self.thread_counts = [n for n, _ in Counter(p.facts.threads for p in found).most_common()]
        self.threads = self.thread_counts[0]
        tokens = np.zeros(len(rounds))
        np.maximum.at(tokens, self._round_of_pass, [p.facts.tokens for p in found])
        self.tokens = float(tokens.mean())

    def per_round(self, name: str) -> Numbers:
        values = self.ledger.by_pass.column(name, len(self.ledger.reader.passes))[self.passes]
        return np.bincount(self._round_of_pass, values).astype(np.float64)

    def round_ns(self) -> Numbers:
        # A round that a kill cut short has ops but no span of its own.
        return np.asarray(np.maximum(self.per_round("round"), self.per_round("ops")))

    def warm_up_left_out(self) -> int:
        warm_up = self.part._replace(is_warm_up=True)
        passes = [] if self.part.is_warm_up else _passes_with_ops(self.ledger, warm_up)
        return len({self.ledger.reader.passes[n].round for n in passes})

    def layers_left_out(self) -> list[str]:
        """Name those that ran only in warm-up, as the last stage of a pipeline may."""
        ledger = self.ledger
        warm_up = ledger.parts.get(self.part._replace(is_warm_up=True))
        layers: dict[int | None, dict[str, None]] = {warm_up: {}, self.number: {}}
        for line, number in ledger.lines.items():
            if line.part in layers and not line.zone:
                place = ledger.reader.places[line.place]
                layers[line.part][_group_name("layer", *place, ledger.layers.get(number))] = None
        return [name for name in layers[warm_up] if name not in layers[self.number]]

    def longest_pause(self) -> Pause:
        ledger = self.ledger
        index = [ledger.lines[line] for line in self._lines]
        pause_ns, follows = (
            ledger.by_line.column(name, len(ledger.lines))[index] for name in ("pause", "follows")
        )
        names, longest = dict(zip(index, self._names("op"), strict=True)), int(pause_ns.argmax())
        time_ns = float(pause_ns[longest]) / len(self.rounds)
        return Pause(time_ns, names.get(int(follows[longest]), ""), names[index[longest]])

    def grouped(self, by: Grouping | None) -> Groups:
        """With None, all the ops are one group."""
        return self.summed([[name] for name in self._names(by)])

    def places(self) -> list[tuple[str, str, str | None]]:
        """Return each op's layer, path and kernel, in the order in which they first ran."""
        places = (self.ledger.reader.places[line.place] for line in self._lines)
        return [(layer, *place) for layer, place in zip(self._names("layer"), places, strict=True)]

    def summed(self, groups_of_each: Sequence[Sequence[str]]) -> Groups:
        """Add each op, in the order of `places`, to all of the groups that are named for it."""
        ledger = self.ledger
        lines = [ledger.lines[line] for line in self._lines]
        index = np.repeat(lines, list(map(len, groups_of_each)))
        numbers: dict[str, int] = {}
        group = np.array([numbers.setdefault(n, len(numbers)) for of in groups_of_each for n in of])

        def column(name: str) -> Numbers:
            return ledger.by_line.column(name, len(ledger.lines)).take(index)

        means = {name: np.bincount(group, column(name)) / len(self.rounds) for name in _SUMMED}
        means["serial"] = np.maximum(means["time"] - sum(means[name] for name in PARTS), 0)
        means["memory"] = np.zeros(len(numbers))
        np.maximum.at(means["memory"], group, column("memory"))
        return Groups(list(numbers), means, self._samples(index, group, len(numbers)))

    def groups_of_ops(self, by: Grouping) -> list[tuple[str, str]]:
        return list(zip(self._names("op"), self._names(by), strict=True))

    def _samples(self, index: Integers, group: Integers, count: int) -> Numbers:
        slots = max(self.ledger.slots[self.number].values()) + 1
        by_round = self.ledger.samples[index, :slots].T
        return np.stack([np.bincount(group, times, count) for times in by_round], axis=1)

    def _names(self, by: Grouping | None) -> list[str]:
        ledger = self.ledger
        repeated = {line.place for line in self._lines if line.call}

        def name(line: Line) -> str:
            place = ledger.reader.places[line.place]
            found = _group_name(by, *place, ledger.layers.get(ledger.lines[line]))
            if by != "op" or line.place not in repeated:
                return found
            return f"{found}#{line.call}{'-' * (line.call == LAST_CALL)}"

        return list(map(name, self._lines))


class Profile:
    """A profile, read once."""

    def __init__(self, store: RunFolder, wanted: Wanted, must_match: bool = True) -> None:
        self.store = store
        self.reader = Reader(store, wanted)
        ledger = Ledger(self.reader)
        if must_match:
            self.reader.require_matches()
        parts = {part for part in ledger.parts if _passes_with_ops(ledger, part)}
        # Warm-up stands in where nothing else ran, as for the one prefill of a generation.
        shown = [p for p in parts if not (p.is_warm_up and p._replace(is_warm_up=False) in parts)]
        self.sections = [Section(ledger, part) for part in sorted(shown, key=_order)]

    def section_like(self, other: Section) -> Section | None:
        return next((s for s in self.sections if s.part[:2] == other.part[:2]), None)


def _passes_with_ops(ledger: Ledger, part: Part) -> list[int]:
    calls = ledger.by_pass.column("calls", len(ledger.reader.passes))
    return [n for n, found in enumerate(ledger.reader.passes) if found.part == part and calls[n]]


def _order(part: Part) -> tuple[bool, str, int]:
    position = PHASES.index(part.phase) if part.phase in PHASES else len(PHASES)
    return part.stage != "prefill", part.stage, position


@functools.lru_cache(maxsize=1 << 15)
def _group_name(by: Grouping | None, path: str, kernel: str | None, layer: str | None) -> str:
    block = layer_name(path if layer is None else layer)
    match by:
        case "kind":
            return kernel or "module"
        case "layer":
            return block
        case "module" if block in BEYOND_THE_MODEL:
            return block
        case "module" if (name := path_name(path)).startswith(block):
            # `layers.*.mlp` for `layers.3.mlp`: a selector for that module in every block.
            return re.sub(r"(?<=\.)[0-9]+$", "*", block) + name.removeprefix(block)
        case "module":
            return path_name(path)
        case "op":
            return place_name(path, kernel)
    return "all ops"
