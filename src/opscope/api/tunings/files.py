"""`opscope tune`: a Hugging Face model, scored on the rows of a file."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from opscope.api.tunings.tuned import Tuned, carry_out
from opscope.errors import InputError
from opscope.inputs import hub
from opscope.inputs.model_request import ModelRequest
from opscope.int8.copying import light_copy
from opscope.messages import counted, say
from opscope.store.naming import RUNS_FOLDER, unused_folder
from opscope.tuning.batches import Batch, check_runs, fingerprinted, runs, stacked
from opscope.tuning.folder import JOURNAL, is_tuned, writable
from opscope.tuning.job import Job
from opscope.tuning.journal import Journal, can_resume, fingerprint
from opscope.tuning.judges import RowJudge, Rows, split
from opscope.tuning.metrics import BUILT_IN, Metric, metric_from
from opscope.tuning.positions import logits_of
from opscope.tuning.sampling import calibration_sample
from opscope.tuning.settings import Asked, settle
from opscope.tuning.workload import workload_for

if TYPE_CHECKING:
    from opscope.inputs.hub.scored import Scored

# Rows are joined up to this many tokens. Pictures and sounds are large enough alone.
_BATCH_TOKENS = 512


@dataclass
class FileTuning:
    request: ModelRequest
    input_columns: Sequence[str]
    label_column: str | None
    metric: str | None
    asked: Asked
    # None until the model and data are known, which may match an unfinished search.
    out: Path | None
    force: bool

    def run(self) -> tuple[Tuned, Path]:
        metric = None if self.metric is None else metric_from(self.metric, "--metric")
        options = hub.check_options(self.request)
        with hub.needing_the_extra():
            from opscope.inputs.hub.scored import Columns, load_scored
        scored = load_scored(
            options, Columns(self.input_columns, self.label_column), self.asked.seed
        )
        job = self._job(scored, metric)
        tuned = carry_out(job, self._open_journal, scored.processors, narrate=True)
        folder = self.out or unused_folder("tune", self.request.name)
        tuned.save(folder, force=self.force)
        if self.asked.plan is None and tuned.report["stopped_by"] is None:
            ((self.asked.folder() or folder) / JOURNAL).unlink(missing_ok=True)
        return tuned, folder

    def _open_journal(self, fingerprints: dict[str, str]) -> Journal:
        if self.out is None:
            earlier = sorted(Path(RUNS_FOLDER).glob("*-tune-*"), reverse=True)
            unfinished = (f for f in earlier if not is_tuned(f) and can_resume(f, fingerprints))
            self.out = next(unfinished, None) or unused_folder("tune", self.request.name)
        with writable(self.out):
            journal = Journal(self.asked.folder() or self.out, fingerprints, self.force)
        if journal.state.menus:
            say(f"resuming in {self.out} after {counted(journal.resumed_trials, 'trial')}")
        return journal

    def _job(self, scored: "Scored", metric: Metric | None) -> Job:
        original, data, seed = light_copy(scored.model), scored.data, self.asked.seed
        labels = (
            [None] * len(data.rows) if data.labels is None else torch.tensor(data.labels)[:, None]
        )
        rows = [Batch(((), row), label) for row, label in zip(data.rows, labels, strict=True)]
        output = check_runs(original, data.description, rows[0])
        metric = metric or self._usual_metric(scored, logits_of(output))
        if metric.needs_labels and data.labels is None:
            raise InputError(
                f"--metric {self.metric} needs a classifier and a column of labels, and "
                f'{data.description} has none; add a column "label", or name it with --label-column'
            )
        settings = settle(self.asked, metric.name, metric.higher_is_better)
        search, held_out = ([rows[n] for n in part] for part in split(len(rows), seed))
        join = _joiner(original, rows[0], seed)
        judged = Rows(join(search), join(held_out), data.share_of_file)
        if count := self.asked.calibration_rows:
            calibration = join(search[:count])
        else:
            calibration = join(calibration_sample(original, search, seed))
        return Job(
            name=(self.asked.conf.name if self.asked.conf else None) or self.request.name,
            original=original,
            calibration=calibration,
            workload=workload_for(original, search),
            judge=RowJudge(original, judged, metric, settings.goal),
            data=data.description,
            data_fingerprint=fingerprint(fingerprinted(rows)),
            asked=self.asked,
            settings=replace(settings, notes=[*data.notes, *settings.notes]),
        )

    def _usual_metric(self, scored: "Scored", logits: torch.Tensor | None) -> Metric:
        if logits is None:
            return BUILT_IN["cosine"]
        # One built-in row has no accuracy to speak of, and one logit has no top class.
        if self.request.data is None or logits.shape[-1] == 1:
            return BUILT_IN["kl"]
        if scored.task == "predict_tokens":
            return BUILT_IN["perplexity"]
        return BUILT_IN["agreement" if scored.data.labels is None else "accuracy"]


def _joiner(model: nn.Module, row: Batch, seed: int) -> Callable[[list[Batch]], list[Batch]]:
    """Return a function that batches rows, if the model takes batches."""
    if not all(isinstance(v, torch.Tensor) and v.ndim for v in row.arguments[1].values()):
        return list
    if not runs(model, stacked([row, row], _BATCH_TOKENS)[0]):
        return list  # A GPT-2 classifier with no padding token, say.

    def join(rows: list[Batch]) -> list[Batch]:
        # Shuffled, so that a trial's first batches are a fair sample.
        batches = stacked(rows, _BATCH_TOKENS)
        return random.Random(seed).sample(batches, len(batches))

    return join
