"""Joins a tracker, the rules and a run folder, from the start of a recording to its end."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

from opscope.api.rules.files import load_features, request_of
from opscope.api.running.ending import end_program, refuse_program
from opscope.api.running.optimisers import hearing_steps
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.ops.roots import Roots
from opscope.ops.tracker import Tracker
from opscope.precision.control.eager import staying_eager
from opscope.precision.explanation import Explanation
from opscope.precision.ruler import Ruler
from opscope.precision.survey import Survey
from opscope.store.recording import Recording
from opscope.torch_private.autograd import running_node
from opscope.torch_private.distributed import at_end_of_backward


class RulesSession:
    running: ClassVar[list["RulesSession"]] = []

    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self.recording = Recording(folder, options.kind, options.max_bytes)
        self.roots, self._options = roots, options
        load_features(options.features)
        self.ruler = Ruler(
            self.recording, roots, request_of(options), self._refuse, options.explain
        )
        self._survey = Survey(self.ruler, roots, self._hand_over) if options.explain else None
        self._tracker = Tracker(roots, [self._survey or self.ruler])
        self._cleanup = contextlib.ExitStack()
        self._follows_optimiser = options.is_supervised
        self._optimiser_steps = 0

    def start(self) -> None:
        self.running.append(self)
        self._cleanup.callback(self.running.remove, self)
        self._cleanup.callback(self._tracker.detach)
        self._tracker.attach()
        before = self._survey.finish if self._survey else None
        self._cleanup.enter_context(hearing_steps(before, self._after_optimiser))
        self._cleanup.enter_context(staying_eager())

    def end_step(self) -> None:
        """The program counts its own steps from now on."""
        has_ended = self._follows_optimiser and self.ruler.is_between_steps
        self._follows_optimiser = False
        if not has_ended:
            self.ruler.end_step()

    def stop(self) -> None:
        """Detach from everything. When this returns, all that was recorded is on disk."""
        self._cleanup.close()
        try:
            if self._survey:
                self._survey.finish()
            else:
                self._note_missing_steps()
            self.ruler.close()
            if self._options.is_supervised and self.roots.trees:
                self.recording.set_unmatched(self.roots.unmatched())
        except Exception as fault:
            self.recording.abort(fault)
        finally:
            self.recording.close()

    def _note_missing_steps(self) -> None:
        calls = max((tree.rounds.count for tree in self.roots.trees), default=0)
        expected = calls if self._follows_optimiser else self._optimiser_steps
        if expected > 1 and self.ruler.step == self._options.first_step:
            self.recording.notice(
                f"no step was ever ended, so all {calls} calls of the model count as one; "
                "to tell them apart, call opscope.step()"
            )

    def _after_optimiser(self) -> None:
        self._optimiser_steps += self.ruler.has_run
        if running_node() is None:
            self._follow_optimiser()
        else:  # Each parameter is stepped as soon as it has its gradient.
            at_end_of_backward(self._follow_optimiser)

    def _follow_optimiser(self) -> None:
        # Several optimisers may share a model, or wrap one another, and make one step together.
        if self._follows_optimiser and self.ruler.has_run:
            self.ruler.end_step()

    def _hand_over(self, explanation: Explanation) -> None:
        self.recording.writer().update_record(explanation=asdict(explanation))
        if self._options.is_supervised and self in self.running:
            end_program(self.recording, 0)

    def _refuse(self, error: InputError) -> None:
        """The rules contradict each other on a model that has only now turned up."""
        if not self._options.is_supervised:
            raise error
        refuse_program(self.recording, error)
