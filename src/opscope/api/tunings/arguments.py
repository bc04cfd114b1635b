"""A tuning job from what `opscope.tune` is given: inputs, and a function or a metric."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from opscope.inputs.calling import state_kept
from opscope.int8.copying import light_copy
from opscope.messages import counted
from opscope.tuning.batches import Batch, Labels, check_runs, fingerprinted, read_batches, with_rows
from opscope.tuning.job import Job
from opscope.tuning.journal import fingerprint
from opscope.tuning.judges import FunctionJudge, Judge, RowJudge, split_batches
from opscope.tuning.metrics import BUILT_IN, Metric, metric_from
from opscope.tuning.positions import logits_of
from opscope.tuning.sampling import calibration_sample
from opscope.tuning.settings import Asked, settle
from opscope.tuning.workload import is_causal, workload_for

# A DataLoader that is given for calibration may hold a whole training set.
_LOADER_ROWS = 512


def job_for(
    model: nn.Module, calibration: Any, evaluate: Any, data: Any, metric: Any, asked: Asked
) -> Job:
    original, notes = light_copy(model), list(_half_precision_notes(model))
    chosen = None if metric is None else metric_from(metric)
    needs_labels = chosen is not None and chosen.needs_labels
    samples: list[Batch] = []
    with _weights_guarded(original):
        if calibration is not None:
            samples = _read_calibration(calibration, original, asked, needs_labels and data is None)
        name, scored = "calibration", samples
        if data is not None:
            name = "data"
            scored = read_batches(name, data, original, "needed" if needs_labels else "likely")
        output = check_runs(original, name, scored[0])

    judge: Judge
    if evaluate is not None:
        settings = settle(asked, FunctionJudge.metric_name, None)
        judge = FunctionJudge(model, partial(_evaluate_gently, evaluate, model), settings.goal)
        described = "evaluate()"
    else:
        chosen = chosen or _usual_metric(original, output, None if data is None else scored[0])
        settings = settle(asked, chosen.name, chosen.higher_is_better)
        rows = split_batches(scored, asked.seed)
        judge = RowJudge(original, rows, chosen, settings.goal)
        described = f"{counted(sum(batch.rows for batch in scored), 'row')} of {name}"
        if data is None or calibration is None:
            samples = list(rows.search)
        if data is None and _is_cut_short(calibration, scored):
            notes.append(f"the loss is measured on the first {described}; a list is used whole")

    if asked.calibration_rows:
        samples = with_rows(samples, asked.calibration_rows)
    else:
        samples = calibration_sample(original, samples, asked.seed)
    return Job(
        name=(asked.conf.name if asked.conf else None) or type(model).__name__,
        original=original,
        calibration=samples,
        workload=workload_for(original, samples),
        judge=judge,
        data=described,
        data_fingerprint=fingerprint(fingerprinted([*scored, *samples])),
        asked=asked,
        settings=replace(settings, notes=[*notes, *settings.notes]),
    )


@contextlib.contextmanager
def _weights_guarded(twin: nn.Module) -> Iterator[None]:
    """RWKV rescales its weights in place on its first call, and the twin's are the user's."""
    shared = [(p, p.data) for p in twin.parameters() if type(p) is nn.Parameter]
    for parameter, values in shared:
        parameter.data = values.clone()
    yield
    for parameter, values in shared:
        if parameter.layout == torch.strided and torch.equal(parameter, values):
            parameter.data = values


def _half_precision_notes(model: nn.Module) -> Iterator[str]:
    """transformers loads many models so by default, and that costs much of the speed."""
    for dtype in {p.dtype for p in model.parameters()} & {torch.bfloat16, torch.float16}:
        yield (
            f"the model is in {str(dtype).removeprefix('torch.')}, and only float32 blocks are "
            "fused; tune model.float() for a faster Transformer"
        )


def _read_calibration(given: Any, model: nn.Module, asked: Asked, labelled: bool) -> list[Batch]:
    is_loader = isinstance(given, DataLoader)
    labels: Labels = "needed" if labelled else "likely" if is_loader else "unlikely"
    most_rows = max(_LOADER_ROWS, asked.calibration_rows or 0) if is_loader else None
    return read_batches("calibration", given, model, labels, most_rows)


def _is_cut_short(given: Any, batches: list[Batch]) -> bool:
    if not isinstance(given, DataLoader):
        return False
    try:
        return len(batches) < len(given)
    except TypeError:  # A stream has no length.
        return sum(batch.rows for batch in batches) >= _LOADER_ROWS


def _usual_metric(model: nn.Module, output: Any, labelled: Batch | None) -> Metric:
    if labelled is not None and labelled.labels is not None:
        return BUILT_IN["perplexity" if is_causal(model) else "accuracy"]
    return BUILT_IN["cosine" if logits_of(output) is None else "kl"]


def _evaluate_gently(evaluate: Callable[[Any], Any], users: nn.Module, model: nn.Module) -> Any:
    with _in_eval_mode(model), state_kept(model) if model is users else contextlib.nullcontext():
        return evaluate(model)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards, undo the `train()` or `requires_grad_(False)` that an evaluation may call."""
    modes = [(module, module.training) for module in model.modules()]
    learning = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
        for parameter, was_learning in learning:
            if parameter.requires_grad != was_learning:
                parameter.requires_grad = was_learning
