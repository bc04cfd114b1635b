"""Records the values and the times of modules, in fewer and fewer rounds as a program goes on."""

from collections.abc import Callable

from opscope.ops.fanout import Fanout
from opscope.ops.observer import Observer
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.selector import parse_selectors
from opscope.store.recording import Recording
from opscope.timing.module_timer import ModuleTimer
from opscope.values.dump import Dump
from opscope.values.settings import Settings

# Every round is watched up to here. From then on, this many are as their number doubles.
_FIRST_ROUNDS, _PER_DOUBLING = 64, 16
_REPEATS_IN_ROUND = 64

MODULES = Settings()
EVERY_OP = Settings(depth="kernel")
KERNELS = Settings(depth="kernel", selectors=parse_selectors("*/*"))


def is_due(round: int) -> bool:
    stride = 1 << max(round.bit_length() - _PER_DOUBLING.bit_length(), 0)
    return round < _FIRST_ROUNDS or round % stride == 0


class Watcher:
    """A subscriber. Between rounds, its attributes may be set to what the next ones need."""

    def __init__(self, recording: Recording, roots: Roots) -> None:
        # What to record of the very next rounds, instead of the modules of those that are due.
        self.next_settings: list[Settings] = []
        self.only_times = False
        self.also: Callable[[Round], Observer | None] = lambda _: None
        self.passed_over = self._repeats = 0
        self._settings = MODULES
        self.dump = Dump(recording, roots, lambda: self._settings, is_live=False)
        self._recording = recording

    def observe(self, round: Round) -> Observer | None:
        self._repeats = 0
        observers: list[Observer | None] = []
        if self._recording.ended:
            return None
        if self.next_settings:
            self._settings = self.next_settings.pop(0)
            return self.dump.observe(round)
        if not self.only_times:
            if not is_due(round.number):
                self.passed_over += not round.tree.prefix
                return None
            self._settings = MODULES
            observers = [self.also(round), self.dump.observe(round)]
        # A fanout counts its observers' own time, which the timer then takes off.
        return Fanout([*filter(None, observers), ModuleTimer(self._recording)])

    def wants_new_round(self) -> bool:
        """Asked when a submodule is called from outside again. Such a round would never end."""
        self._repeats += 1
        return self._repeats >= _REPEATS_IN_ROUND

    def notice(self, text: str) -> None:
        self._recording.notice(text)
