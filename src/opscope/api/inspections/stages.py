"""Shows how far an inspection has come, and lets any of its stages fail alone."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from opscope.messages import gist, say
from opscope.report.progress import progress_bar

# Each with what is being done, and what the table lacks without it.
_STAGES = {
    "values": ("Reading values", "kernels' values"),
    "time": ("Timing modules", "times of a warm call"),
    "profile": ("Timing kernels and threads", "waiting or kernels' times"),
    "errors": ("Emulating INT8 and FP8", "outliers or errors"),
    "int8": ("Timing INT8", "INT8 times"),
    "traffic": ("Predicting traffic", "bytes sent"),
}
# Where no bar can be drawn, stages are named once the work has taken this long.
_PATIENCE_S = 3


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._start_s = time.monotonic()

    @contextlib.contextmanager
    def doing(
        self, stage: str, excuse: Callable[[str], None] | None = None
    ) -> Iterator[Callable[[float], None]]:
        """Yield a function that takes the share that is done. Without `excuse`, errors pass."""
        (words, columns), position = _STAGES[stage], list(_STAGES).index(stage)
        start_s = time.monotonic()
        if start_s - self._start_s > _PATIENCE_S and not (sys.stderr and sys.stderr.isatty()):
            say(f"{words[0].lower()}{words[1:]}")
        try:
            self._progress(position / len(_STAGES), words)
            yield lambda share: self._progress((position + share) / len(_STAGES), words)
        except Exception as error:
            if excuse is None:
                raise
            excuse(f"there are no {columns}: {gist(error)}")
        finally:
            self.seconds[stage] = time.monotonic() - start_s

    @contextlib.contextmanager
    def loading(self, name: str) -> Iterator[None]:
        """It has no bar of ours, since a download draws its own."""
        say(f"loading {name}")
        yield
        self.seconds["load"] = time.monotonic() - self._start_s

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with progress_bar() as self._progress:
            yield
