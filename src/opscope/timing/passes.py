"""What is known of each round of a profile, from the table `rounds`."""

import functools
import json
from collections import Counter
from typing import Any, NamedTuple

from opscope.store.run import RunFolder

_COLUMNS = ("root", "round", "stage", "thread", "settings")


class RoundFacts(NamedTuple):
    stage: str = "prefill"
    is_warm_up: bool = False
    threads: int = 0  # 0 where unknown, like `tokens`
    tokens: int = 0
    caller: str = ""  # the name of the thread that called the model


class Part(NamedTuple):
    """Rounds and phases that are alike, and so are summed together."""

    stage: str
    phase: str
    is_warm_up: bool


class Pass(NamedTuple):
    """One phase of one round of one of a rank's models."""

    rank: int
    round: int
    part: Part
    facts: RoundFacts


class Rounds:
    def __init__(self, store: RunFolder, warm_up: int | None = None) -> None:
        """`warm_up` is a count of first rounds, which overrules the recorder's marks."""
        self._warm_up = warm_up
        self._facts: dict[tuple[int, str, int], RoundFacts] = {}
        self.runtime = "pytorch"
        self.dropped_events = 0
        self.only = ""  # what the recorder was asked for, if not for all of the ops
        for rank in store.ranks():
            for batch in store.batches("rounds", rank, _COLUMNS):
                for root, round, *facts in zip(*batch.to_pydict().values(), strict=True):
                    self._add((rank, root or "", round), *facts)
        self._roots = {root for _, root, _ in self._facts}
        alike = {(rank, n, f.stage, f.is_warm_up) for (rank, _, n), f in self._facts.items()}
        self._counts = Counter(key[2:] for key in alike)

    @property
    def is_partial(self) -> bool:
        return bool(self.only)

    def root_of(self, path: str) -> str:
        """Every model but the first has its name at the start of its paths."""
        prefix = path.partition(".")[0]
        return prefix if prefix in self._roots else ""

    def pass_of(self, rank: int, root: str, round: int, phase: str) -> Pass:
        facts = self._facts.get((rank, root, round)) or RoundFacts()
        if self._warm_up is not None:
            facts = facts._replace(is_warm_up=round < self._warm_up)
        return Pass(rank, round, Part(facts.stage, phase, facts.is_warm_up), facts)

    def count(self, part: Part) -> int:
        return self._counts[part.stage, part.is_warm_up]

    def thread_counts(self) -> list[int]:
        return sorted({facts.threads for facts in self._facts.values() if facts.threads})

    def title(self, stage: str, phase: str) -> str:
        """Speak of prefill only where there is a decode to tell it from."""
        if self.runtime == "pytorch" and all(found != "decode" for found, _ in self._counts):
            return phase
        return stage if phase == "forward" else f"{stage} {phase}"

    def _add(self, key: tuple[int, str, int], stage: str, caller: str, text: str) -> None:
        settings = _settings(text)
        marked = bool(settings.get("warm_up"))
        is_warm_up = marked if self._warm_up is None else key[2] < self._warm_up
        threads, tokens = _count(settings, "threads"), _count(settings, "tokens")
        self._facts[key] = RoundFacts(stage or "prefill", is_warm_up, threads, tokens, caller or "")
        self.runtime = str(settings.get("runtime", self.runtime))
        if only := settings.get("only"):
            self.only = ", ".join(map(str, only)) if isinstance(only, list) else str(only)
        self.dropped_events += _count(settings, "dropped_events")


@functools.lru_cache(maxsize=256)
def _settings(text: str | None) -> dict[str, Any]:
    try:
        settings = json.loads(text or "{}")
    except ValueError:
        return {}
    return settings if isinstance(settings, dict) else {}


def _count(settings: dict[str, Any], name: str) -> int:
    value = settings.get(name)
    return value if isinstance(value, int) else 0
