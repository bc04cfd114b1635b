"""Records the collectives of a program that knows nothing of opscope."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
from pathlib import Path

from opscope.api.running.options import Options
from opscope.api.workloads.recording import PRETEND_VARIABLE
from opscope.comm.recording.recorder import Recorder
from opscope.ops.roots import Roots
from opscope.store.launch import current_launch
from opscope.store.recording import Recording


class WorkloadSession:
    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self.recording = Recording(folder, options.kind, options.max_bytes)
        self._roots = roots
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        launcher = None
        if os.environ.get(PRETEND_VARIABLE):
            from opscope.comm.recording.pretence import hollow_tensors, pretend, pretended_world

            launch, launcher = current_launch(), pretend
            self._undo.enter_context(pretended_world(launch.rank, launch.world_size))
            self._undo.enter_context(hollow_tensors())
        recorder = Recorder(self.recording, self._roots, launcher)
        self._undo.callback(recorder.detach)
        recorder.attach()
        if multiprocessing.parent_process():  # Its workers skip `atexit`.
            multiprocessing.util.Finalize(None, self.stop, exitpriority=1)

    def stop(self) -> None:
        try:
            self._undo.close()
        finally:
            self.recording.close()
