"""Settings that follow a config file while the model runs."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from opscope.inputs.live import LiveFile
from opscope.messages import say
from opscope.store.recording import Recording
from opscope.values.config import DISABLED, read_config
from opscope.values.settings import Settings

_POLL_SECONDS = 0.25


class LiveSettings:
    """Each round asks for itself; the thread only tells the user of an edit without delay."""

    def __init__(self, file: Path, recording: Recording, on_begin: Callable[[], None]) -> None:
        self._file, self._recording, self._on_begin = file, recording, on_begin
        self._live = LiveFile(file, read_config, DISABLED, self._report)
        self._announced = DISABLED
        self._watching_in: int | None = None
        self._stop = threading.Event()

    def watch(self) -> None:
        self._watching_in, self._lock = os.getpid(), threading.Lock()
        first = self._live.current()
        threading.Thread(
            target=self._poll, args=(first,), name="opscope-config", daemon=True
        ).start()

    def current(self) -> Settings:
        if self._watching_in != os.getpid():  # No thread survives a fork.
            self.watch()
        with self._lock:
            settings = self._live.current()
            if settings is not self._announced and settings != self._announced:
                self._announce(settings)
                self._announced = settings
            return self._announced

    def close(self) -> None:
        self._stop.set()

    def _poll(self, first: Settings) -> None:
        # Until the file changes, the first round speaks: a launcher, which has none, stays quiet.
        changed = False
        while not self._stop.wait(_POLL_SECONDS) and not self._recording.ended:
            if changed := changed or self._live.current() is not first:
                self.current()

    def _report(self, problem: str) -> None:
        meanwhile = (
            "the last good settings stay" if self._announced.enabled else "nothing is dumped"
        )
        say(f"{problem}. Until it is mended, {meanwhile}")

    def _announce(self, settings: Settings) -> None:
        if settings.enabled and not self._announced.enabled:
            self._on_begin()
            say(f"dumping has begun, to {self._recording.folder}; the model will run slower")
        elif settings.enabled:
            say(f"{self._file}: the new settings apply from the next round")
        elif self._announced.enabled:
            say(f"dumping is off, as {self._file} is gone or has dump_enable false")
