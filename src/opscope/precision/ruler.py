"""The tracker's subscriber for rules: it plans each round, and ends each step."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.live import LiveFile
from opscope.messages import say
from opscope.ops.identity import path_name
from opscope.ops.observer import Observer
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tree import Tree
from opscope.precision.casts import release_spare_memory
from opscope.precision.control.marks import Marks
from opscope.precision.control.planner import Planner
from opscope.precision.control.scales import Scales
from opscope.precision.control.site import Moment
from opscope.precision.control.steering import Plans, Steering
from opscope.precision.explanation import NOT_CALLED, explain, lines_of
from opscope.precision.logs.ledger import rows_of
from opscope.precision.logs.outlets import Outlets
from opscope.precision.logs.ranks import Ranks
from opscope.precision.logs.watcher import Watcher
from opscope.precision.request import Request
from opscope.precision.rules.actions import Rule
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.torch_private.dispatcher import unobserved


class Ruler:
    def __init__(
        self,
        recording: Recording,
        roots: Roots,
        request: Request,
        refuse: Callable[[InputError], None],
        is_quiet: bool,
    ) -> None:
        """`is_quiet` leaves it to the caller to say what the rules ask for in vain."""
        self.step = request.first_step
        self._refuse = refuse
        # Whether a model has run since the last step ended.
        self.has_run = False
        self._recording, self._roots, self.request = recording, roots, request
        self.planner = self._read()
        self._live: LiveFile[Planner | None] | None = None
        if request.file is not None:
            self._live = LiveFile(Path(request.file), self._read, None, self._report)
        self._watcher = Watcher(recording, self._note)
        self._outlets = Outlets(recording)
        self._ranks = Ranks(recording.notice, request.per_rank)
        self._scales = self._new_scales()
        self._marks = Marks()
        self._rounds = itertools.count()
        self._last_observed: tuple[int, Planner] | None = None
        self._described: object = None
        self._history: list[dict[str, object]] = []
        self._is_emulated = False
        self._is_reported = is_quiet
        # The paths of the layers that had a plan, and of those that were then called.
        self._planned: dict[str, None] = {}
        self._reached: set[str] = set()
        self._lock = threading.RLock()

    @property
    def is_between_steps(self) -> bool:
        return self.step > self.request.first_step and not self.has_run

    def observe(self, round: Round) -> Observer | None:
        with self._lock:
            if not self._ranks.can_meet:  # Otherwise they change over together, between steps.
                self._adopt(self._edited())
            self.has_run, self._last_observed = True, (self.step, self.planner)
            plans = self.plan_for(round.tree)
            by_layer = {layer: plan for unit in plans.values() for layer, plan in unit.items()}
            self._planned |= dict.fromkeys(layer.path for layer in by_layer)
            self._is_emulated |= any(plan.changes_numbers for plan in by_layer.values())
            self.describe()
            recipe, number = self.planner.recipe, next(self._rounds)
            moment = Moment(self.step, number, round.rank, recipe, self._scales, self._reached)
        return Steering(plans, moment, self._watcher.see, self._recording.notice) if plans else None

    def plan_for(self, tree: Tree) -> Plans:
        try:
            return self.planner.plans(tree, self.step)
        except InputError as contradiction:
            self._refuse(contradiction)
            raise

    def wants_new_round(self) -> bool:
        return self._last_observed != (self.step, self.planner)

    def notice(self, text: str) -> None:
        # The tracker's words about ops that go unobserved are for dumps.
        if text.startswith(("recording stopped", "part of the program")):
            self._recording.notice(text.replace("are not observed", "are not under the rules"))

    def describe(self) -> None:
        """Put the models and the rules in the run, unless they are there as they stand."""
        state = self.planner, [tree.version for tree in self._roots.trees], self._is_emulated
        if state == self._described or self._recording.ended:
            return
        self._described, explanation = state, explain(self.planner, self.request)
        self._marks.follow(self.planner)
        with self._guarded():
            self._recording.set_model(self._roots.describe())
            self._outlets.log(lines_of(explanation))
            recipe, book = self.planner.recipe, self.planner.book
            if not self._history or self._history[-1]["rules"] is not book.content:
                text = recipe.text if recipe else "none"
                self._history.append({"step": self.step, "recipe": text, "rules": book.content})
            gemms = "emulated" if self._is_emulated else "unchanged"
            layers = sum(layer.is_controlled for layer in explanation.layers)
            self._recording.writer().update_record(rules=self._history, gemms=gemms, layers=layers)
            if self._is_emulated:
                self._recording.writer().mark_numbers("stats", "emulated")

    def report_problems(self) -> None:
        """Call this once all the models have run, or a section would seem to match nothing."""
        if not self._is_reported and self._roots.trees:
            self._is_reported = True
            for problem in self.planner.problems():
                self._recording.notice(problem)

    def end_step(self) -> None:
        with self._lock, unobserved():
            self.report_problems()
            self._meet_other_ranks()
            self._write_statistics(can_merge=True)
            self.step, self.has_run = self.step + 1, False

    def close(self) -> None:
        with self._lock, unobserved():
            self._marks.clear()
            self.report_problems()
            if idle := [path for path in self._planned if path not in self._reached]:
                others = f", like {len(idle) - 1} more," if idle[1:] else ""
                self._recording.notice(f'"{path_name(idle[0])}"{others} {NOT_CALLED}')
            # The other ranks may be gone by now, so a step that was never ended stays unmerged.
            self._write_statistics(can_merge=False)
            with self._guarded():
                if self._described is not None:
                    steps = self.step + self.has_run - self.request.first_step
                    self._recording.writer().update_record(steps=steps)
                    self._outlets.log(self._recording.notices)
                self._outlets.close()
            self._ranks.close()
            release_spare_memory()

    def _meet_other_ranks(self) -> None:
        if not self._ranks.can_meet:
            return
        edited, gradients = self._edited(), self._watcher.weight_gradients
        amaxes = self._scales.fresh() if self._scales else {}
        own = [zlib.crc32(repr(edited.book.content).encode()), amaxes, gradients.describe()]
        if (gathered := self._ranks.gather(own)) is None:
            return
        versions, all_amaxes, sums = zip(*gathered, strict=True)
        gradients.join_replicas(self._ranks, sums)
        if self._scales:
            self._scales.note_ranks(all_amaxes)
        if len(set(versions)) == 1:
            self._adopt(edited, self.step + 1)

    def _write_statistics(self, can_merge: bool) -> None:
        entries, launch = [], current_launch()
        with self._guarded():
            self._watcher.end_step()
            entries = self._watcher.ledger.take()
        gathered = self._ranks.gather(entries) if can_merge else None
        with self._guarded():
            if gathered is None:
                rank = launch.rank if launch.world_size > 1 else None
                self._outlets.write(rows_of([entries]), self.step, rank)
            elif self._ranks.rank == 0:
                self._outlets.write(rows_of(gathered), self.step, None)

    def _read(self, _file: Path | None = None) -> Planner:
        planner = Planner(self._roots, *self.request.read())
        planner.rules_by_layer()
        return planner

    def _edited(self) -> Planner:
        """Return the file's last good rules. They stay if it is deleted, as editors do."""
        edited = self._live.current() if self._live else None
        is_new = edited is not None and edited.book.content != self.planner.book.content
        return edited if edited is not None and is_new else self.planner

    def _adopt(self, planner: Planner, step: int | None = None) -> None:
        if planner is self.planner:
            return
        before, self.planner = self.planner, planner
        if planner.recipe != before.recipe:
            self._scales = self._new_scales()
        first = self.step if step is None else step
        self._recording.notice(f"{planner.book.file}: the new rules apply from step {first}")
        for problem in planner.problems():
            self._recording.notice(problem)

    def _new_scales(self) -> Scales | None:
        return Scales(self.planner.recipe) if self.planner.recipe else None

    def _report(self, problem: str) -> None:
        say(f"{problem}. Until it is mended, the last good rules stay")

    def _note(self, rule: Rule, text: str) -> None:
        self._recording.notice(f"{self.planner.book.file}:{rule.line}: {rule.feature} {text}")

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A full disk ends the logs. The rules hold on, or the numbers would change midway."""
        try:
            yield
        except Exception as fault:
            self._recording.abort(fault)
