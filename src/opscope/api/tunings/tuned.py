"""What `opscope.tune` returns."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opscope.api.tunings.table import op_table
from opscope.errors import InputError
from opscope.messages import say
from opscope.report.notebook import Displayed
from opscope.report.page.cards import Section
from opscope.report.plain import plain
from opscope.report.progress import progress_bar
from opscope.report.sections.tuning import tuning_section
from opscope.report.tuning import render_outcome, render_trial
from opscope.tuning.job import Job, run
from opscope.tuning.journal import Journal
from opscope.tuning.outcome import Outcome, TrialSummary
from opscope.tuning.saving import Parts, is_hugging_face, save
from opscope.tuning.tuner import Watchers


class Tuned(Displayed):
    """A tuned model, and what is known about it. Printing it gives the report."""

    def __init__(self, parts: Parts, outcome: Outcome, processors: Sequence[Any] | None) -> None:
        self._parts, self._outcome, self._processors = parts, outcome, processors

    @property
    def model(self) -> nn.Module:
        """Called just as the original was; in eval mode, and with no gradients."""
        return self._parts.model

    @property
    def met_goal(self) -> bool:
        return self._outcome.met_goal

    @property
    def report(self) -> dict[str, Any]:
        """The scores, speed, ops and trials as plain data, as `opscope tune --json` prints them."""
        outcome = self._outcome
        overall = outcome.evidence.overall
        headline = {
            "met_goal": outcome.met_goal,
            **{name: getattr(overall, name) for name in ("baseline", "score", "loss")},
            "speed_up": outcome.speed.speed_up,
        }
        data: dict[str, Any] = plain(headline | vars(outcome))
        return data

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write a folder that `opscope.load_model` reads. `force` replaces a tuned model there."""
        path, source, processors = Path(folder).expanduser(), None, self._processors
        if is_hugging_face(self.model) and (source := str(self.model.name_or_path) or None):
            from opscope.inputs.hub.rebuilding import processors_at_hand

            source = str(Path(source).resolve()) if Path(source).is_dir() else source
            processors = processors_at_hand(source) if processors is None else processors
        save(self._parts, path, source, processors or (), self.report, force)
        return path

    def __repr__(self) -> str:
        return "\n".join(render_outcome(self._outcome))

    def _section(self) -> Section:
        return tuning_section(self._outcome)

    def _records(self) -> list[dict[str, Any]]:
        """A row for each op, with its choice's settings as columns."""
        ops = map(asdict, self._outcome.ops)
        return [{"path": op["path"], "kind": op["kind"]} | op.pop("choice") | op for op in ops]


def carry_out(
    job: Job,
    open_journal: Callable[[dict[str, str]], Journal],
    processors: Sequence[Any] | None = None,
    narrate: bool = False,
) -> Tuned:
    """`narrate` gives each step and trial a line on stderr, which a log shows as a bar cannot."""
    steps: set[str] = set()

    def on_trial(number: int, trial: TrialSummary) -> None:
        if narrate:
            say(render_trial(number, trial, job.settings.goal))

    def progress(share: float, doing: str) -> None:
        if narrate and doing not in steps and not doing.startswith("Trial"):
            say(doing[0].lower() + doing[1:])
            steps.add(doing)
        bar(share, doing)

    for note in job.settings.notes:
        say(note)
    with progress_bar() as bar, torch.random.fork_rng(devices=[]):
        parts, outcome = run(job, open_journal, Watchers(progress, on_trial))
        progress(0, "Profiling")
        try:
            table = op_table(job.original, parts.model, job.workload, outcome)
        except InputError as error:  # No reason to lose a finished search.
            table = None
            outcome.notes.append(f"there is no op table: {error}")
    return Tuned(parts, replace(outcome, op_table=table), processors)
