"""The steps of a tuning: baseline, calibration, each op's menu, the search, and the last timing."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from opscope.messages import counted
from opscope.ops.choice import FP32, Choice
from opscope.tuning.batches import Batch
from opscope.tuning.clock import cpu_times_ns
from opscope.tuning.evidence import Evidence
from opscope.tuning.journal import Journal, Trial
from opscope.tuning.judges import Judge, Tick
from opscope.tuning.ladder import Plan
from opscope.tuning.menus import Menu, MenuMaker, ladder_of
from opscope.tuning.op_times import OpTimer
from opscope.tuning.outcome import SoFar, TrialSummary
from opscope.tuning.probes import take_probes
from opscope.tuning.search import OutOfBudgetError, search
from opscope.tuning.settings import Settings
from opscope.tuning.ties import stored_once
from opscope.tuning.workload import Workload
from opscope.tuning.workshop import Workshop

# Takes the share of a step that is done, and what the step is.
Progress = Callable[[float, str], None]
_LEAST_OTHER_SHARE = 0.05
_WRITE_EVERY_S = 5.0


@dataclass(frozen=True)
class Watchers:
    progress: Progress
    on_trial: Callable[[int, TrialSummary], None]

    def tick(self, doing: str) -> Tick:
        return lambda share: self.progress(share, doing)


class Tuner:
    def __init__(
        self,
        workshop: Workshop,
        judge: Judge,
        settings: Settings,
        journal: Journal,
        watchers: Watchers,
        start_s: float,
    ) -> None:
        self._workshop, self._judge, self._settings = workshop, judge, settings
        self._journal, self._state, self._watchers = journal, journal.state, watchers
        self._end_s = start_s + settings.budget.max_seconds
        self._best: Plan | None = None

    def measure_ops(
        self,
        choices: Mapping[str, Sequence[Choice]],
        workload: Workload,
        calibration: Sequence[Batch],
        seed: int,
    ) -> None:
        """Make a menu for each of these ops, unless the journal has it."""
        shop, state, tick = self._workshop, self._state, self._watchers.tick("Measuring ops")
        if left := list(choices)[len(state.menus) :]:
            tick(0)
            timer = OpTimer(shop.original, shop.ops, workload)
            probes = take_probes(shop.original, shop.ops, calibration, seed)
            maker = MenuMaker(timer, probes, shop.calibrations, self._settings.objective)
            written_s = time.monotonic()
            for path in left:
                state.menus.append(maker.menu(shop.ops[path], choices[path], shop.is_fused(path)))
                tick(len(state.menus) / len(choices))
                if time.monotonic() - written_s > _WRITE_EVERY_S:
                    self._journal.write()
                    written_s = time.monotonic()
        if state.other_ns is None:
            quickest = tuple(map(_quickest, state.menus))
            (total_ns,) = cpu_times_ns([partial(workload.run, self._model(quickest))], 2, 0.1)
            state.other_ns = max(total_ns - self._ops_ns(quickest), total_ns * _LEAST_OTHER_SHARE)
            self._journal.write()

    def search(self) -> tuple[Evidence, str | None]:
        """Leave the workshop set to the best plan. Return its evidence, and the budget if spent."""
        ladder = ladder_of(self._state.menus, self._state.other_ns or 1, self._settings.objective)
        found = search(ladder, self._settings.goal, self._screen, self._confirm)
        self._best = found.plan
        self._model(found.plan)
        evidence = self._trial(found.plan).confirmed
        assert evidence is not None
        return evidence, found.stopped_by

    def summaries(self, is_kept: bool = False) -> list[TrialSummary]:
        """`is_kept` says that the search's best plan is the one that the user gets."""
        return [
            replace(self._summary(trial), is_chosen=is_kept and trial.plan == self._best)
            for trial in self._state.trials
        ]

    def _screen(self, plan: Plan) -> float:
        trials, budget = self._state.trials, self._settings.budget
        if all(trial.plan != plan for trial in trials):
            if len(trials) >= budget.max_trials:
                raise OutOfBudgetError(counted(budget.max_trials, "trial"))
            start_s = time.monotonic()
            if trials and start_s + trials[-1].seconds > self._end_s:
                raise OutOfBudgetError(f"{budget.max_seconds:g} s")
            tick = self._watchers.tick(f"Trial {len(trials) + 1}")
            tick(0)
            evidence = self._judge.screen(self._model(plan), plan, tick)
            trials.append(Trial(plan, evidence, time.monotonic() - start_s))
            self._write_trials()
            self._watchers.on_trial(len(trials), self._summary(trials[-1]))
        return self._trial(plan).screened.judged_loss

    def _confirm(self, plan: Plan) -> float:
        trial = self._trial(plan)
        if trial.confirmed is None:
            tick = self._watchers.tick("Confirming")
            trial.confirmed = self._judge.confirm(self._model(plan), plan, tick)
            self._write_trials()
        return trial.confirmed.judged_loss

    def _write_trials(self) -> None:
        self._state.so_far = SoFar(self._judge.metric_name, self._settings.goal, self.summaries())
        self._journal.write()

    def _trial(self, plan: Plan) -> Trial:
        return next(trial for trial in self._state.trials if trial.plan == plan)

    def _choices(self, plan: Plan) -> dict[str, Choice]:
        menus = self._state.menus
        choices = {m.path: m.options[n].choice for m, n in zip(menus, plan, strict=True)}
        offered = {menu.path: [option.choice for option in menu.options] for menu in menus}
        return stored_once(choices, self._workshop.ops, offered)

    def _model(self, plan: Plan) -> nn.Module:
        return self._workshop.set_to(self._choices(plan))

    def _ops_ns(self, plan: Plan) -> float:
        return sum(menu.options[n].time_ns for menu, n in zip(self._state.menus, plan, strict=True))

    def _summary(self, trial: Trial) -> TrialSummary:
        allows = self._settings.goal.allows
        choices = dict.fromkeys(self._workshop.ops, FP32) | self._choices(trial.plan)
        passed = allows(trial.screened.judged_loss)
        was_rejected = passed and not allows((trial.confirmed or trial.screened).judged_loss)
        return TrialSummary(
            ops=dict(Counter(choice.precision for choice in choices.values()).most_common()),
            predicted_time_ns=self._ops_ns(trial.plan) + (self._state.other_ns or 0),
            measured=trial.screened.overall,
            passed=passed and not was_rejected,
            was_rejected=was_rejected,
            seconds=trial.seconds,
        )


def _quickest(menu: Menu) -> int:
    return min(range(len(menu.options)), key=lambda n: menu.options[n].time_ns)
