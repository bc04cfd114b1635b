"""Settings that follow a config file while the model runs."""

import os
import threading
from pathlib import Path

from opscope.inputs.live import LiveFile
from opscope.messages import say
from opscope.store.recording import Recording
from opscope.values.config import DISABLED, read_config
from opscope.values.settings import Settings

_POLL_SECONDS = 0.25


def _report(problem: str) -> None:
    say(f"{problem}. Until it is mended, the last good settings stay")


class LiveSettings:
    """Each round asks for itself; the thread only tells the user of an edit without delay."""

    def __init__(self, file: Path, recording: Recording) -> None:
        self._file, self._recording = file, recording
        self._live = LiveFile(file, read_config, DISABLED, _report)
        self._announced = DISABLED
        self._polling_in: int | None = None
        self._stop = threading.Event()

    def current(self) -> Settings:
        if self._polling_in != os.getpid():  # No thread survives a fork.
            self._polling_in, self._lock = os.getpid(), threading.Lock()
            threading.Thread(target=self._poll, name="opscope-config", daemon=True).start()
        with self._lock:
            settings = self._live.current()
            if settings is not self._announced and settings != self._announced:
                self._announce(settings)
                self._announced = settings
            return self._announced

    def close(self) -> None:
        self._stop.set()

    def _poll(self) -> None:
        while not self._stop.wait(_POLL_SECONDS) and not self._recording.ended:
            self.current()

    def _announce(self, settings: Settings) -> None:
        if settings.enabled and not self._announced.enabled:
            say(f"dumping has begun, to {self._recording.folder}; the model will run slower")
        elif settings.enabled:
            say(f"{self._file}: the new settings apply from the next round")
        elif self._announced.enabled:
            say(f"dumping is off, as {self._file} is gone or has dump_enable false")
