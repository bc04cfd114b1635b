"""An inspection, from its first round to its last stage."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from time import monotonic_ns
from typing import Any

import torch
from torch import nn

from opscope.api.inspections.capture import Capture
from opscope.api.inspections.stages import Stages
from opscope.api.inspections.stored import KEY, Study
from opscope.api.inspections.subject import Subject
from opscope.api.inspections.watching import KERNELS, MODULES, Watcher
from opscope.api.running.options import Options
from opscope.api.running.sample_loss import sample_loss
from opscope.messages import gist
from opscope.ops.boundaries import end_waiting_rounds
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.precision.control.eager import staying_eager
from opscope.store.folder import PROFILE
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.store.run import RunFolder
from opscope.values.digest import Slot, digest_of

# A call is timed again while both of these last.
_SECONDS, _MOST_CALLS = 1.5, 9
_CALLS_IN_LAUNCH = 3


class Session:
    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self.recording = Recording(folder, options.kind, options.max_bytes)
        self.watcher = Watcher(self.recording, roots)
        self._roots, self._options = roots, options
        self._tracker = Tracker(roots, [self.watcher])
        self._study = Study()

    def start(self) -> None:
        self._tracker.attach()

    def stop(self) -> None:
        self._tracker.detach()
        try:
            self.watcher.dump.close()
        finally:
            self.recording.close()

    def study(self, subject: Subject, stages: Stages) -> None:
        """Fill every column but the values, which the watcher has had its chance to see."""
        # Imported only now, since a program should start as it would without us.
        from opscope.api.inspections.crowding import threads_are_crowded
        from opscope.tuning.clock import is_busy, one_thread

        notice, study = self.recording.notice, self._study
        if count := self.watcher.passed_over:
            notice(f"values were not read in {count:,} of the later rounds, to save time")
        compiled = (unit.module() for unit in self._roots.units() if unit.compiled)
        if subject.is_compiled or any(
            not isinstance(module, torch.jit.ScriptModule) for module in compiled
        ):
            notice("the times are those of the model without torch.compile")
        study.crowded_threads = torch.get_num_threads() if threads_are_crowded() else None
        study.was_busy = bool(study.crowded_threads) or is_busy()
        with one_thread() if study.crowded_threads else contextlib.nullcontext():
            self._measure(subject, stages)
        self.predict(subject.model, stages)

    def _measure(self, subject: Subject, stages: Stages) -> None:
        from opscope.api.inspections.emulating import emulate
        from opscope.api.inspections.savings import int8_times

        notice, study = self.recording.notice, self._study
        with self._stage(stages, "time"):
            self.watcher.next_settings, self.watcher.only_times = [], True
            study.calls_ns = _repeated(lambda: self._run_as_round(subject))
        self._tracker.detach()
        with self._stage(stages, "profile"):
            study.profiled_calls = self._profile(subject)
        with self._stage(stages, "errors") as tick:
            study.emulation = emulate(subject, notice, tick)
        with self._stage(stages, "int8") as tick:
            study.int8_times_ns = int8_times(subject, notice, tick)

    def predict(self, model: nn.Module, stages: Stages) -> None:
        from opscope.api.inspections.traffic import traffic_of

        if flags := dict(self._options.layout):
            with self._stage(stages, "traffic"):
                slots = self._slots()
                outputs = (s for s in slots if (s.kernel, s.role, s.index) == (None, "output", 0))
                shapes = {slot.path: slot.shape for slot in outputs}
                self._study.traffic = traffic_of(model, flags, shapes, self.recording.notice)

    def _slots(self) -> list[Slot]:
        return digest_of(RunFolder(self.recording.folder)).slots

    def _run_as_round(self, subject: Subject) -> None:
        end_waiting_rounds(self._tracker.position())  # The root may never be called.
        subject.run()

    def _profile(self, subject: Subject) -> int:
        from opscope.api.profiles.profiling import profiling

        def backward(result: Any) -> None:
            sample_loss(result).backward()

        then = backward if subject.trains else None
        options, folder = Options(kind="profile", warm_up=0), self.recording.folder / PROFILE
        with profiling(subject.model, folder, options, force=True):
            return len(_repeated(lambda: subject.run(then)))

    @contextlib.contextmanager
    def _stage(self, stages: Stages, name: str) -> Iterator[Callable[[float], None]]:
        with stages.doing(name, self.recording.notice) as tick:
            yield tick
        self._study.stage_seconds = stages.seconds
        self._save()

    def _save(self) -> None:
        self._study.unread_rounds = self.watcher.passed_over
        self.recording.writer().update_record(**{KEY: asdict(self._study)})


class ProgramSession(Session):
    """It only watches while the program runs, and so cannot change what that computes."""

    _best: Capture | None = None

    def start(self) -> None:
        self.watcher.also = self._capture
        super().start()

    def stop(self) -> None:
        try:
            if self._best and not self.recording.ended and not self.recording.writer().rank:
                stages = Stages()
                # The program has printed all that it meant to.
                with stages.shown(), staying_eager(), contextlib.redirect_stdout(io.StringIO()):
                    self._study_again(self._best, stages)
        except KeyboardInterrupt:
            self.recording.notice("columns are missing, as the inspection was interrupted")
        finally:
            super().stop()

    def _capture(self, round: Round) -> Capture | None:
        return None if round.tree.prefix else Capture(self._best, self._keep)

    def _keep(self, capture: Capture) -> None:
        self._best = capture

    def _study_again(self, capture: Capture, stages: Stages) -> None:
        self.watcher.also = lambda _: None
        for tree in self._roots.trees:
            if tree.prefix and any(unit.children for unit in tree.root.walk()):
                self.recording.notice(
                    f"{tree.prefix} has only its values; for the rest, give --root {tree.prefix}"
                )
        try:
            with stages.doing("values"):
                subject = capture.subject()
                self._read_again(subject)
        except Exception as error:
            self.recording.notice(
                f"there are only values and times, as the call cannot be repeated: {gist(error)}"
            )
            self._save()
            self.predict(capture.model, stages)
        else:
            self.study(subject, stages)

    def _read_again(self, subject: Subject) -> None:
        self.watcher.next_settings = [KERNELS]
        self._run_as_round(subject)
        if self.watcher.passed_over:
            spoilt = [slot for slot in self._slots() if slot.strays and slot.role == "output"]
            # The weights went bad after the last round that was read.
            if spoilt and all(slot.kernel for slot in spoilt):
                self.watcher.next_settings = [MODULES]
                self._run_as_round(subject)


def _repeated(run: Callable[[], object]) -> list[tuple[int, int]]:
    """Return when each call began and ended."""
    # The ranks of a launch must all make as many calls, in case these meet in collectives.
    is_alone = current_launch().world_size == 1
    calls: list[tuple[int, int]] = []
    while len(calls) < (_MOST_CALLS if is_alone else _CALLS_IN_LAUNCH):
        start_ns = monotonic_ns()
        run()
        calls.append((start_ns, monotonic_ns()))
        if is_alone and calls[-1][1] - calls[0][0] > _SECONDS * 1e9:
            break
    return calls
