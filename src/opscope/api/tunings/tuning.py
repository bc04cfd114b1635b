"""`opscope.tune` and `opscope.load_model`."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from opscope.api.dumps.dumping import PathLike, require_module
from opscope.api.tunings.arguments import job_for
from opscope.api.tunings.tuned import Tuned, carry_out
from opscope.errors import InputError
from opscope.inputs.calling import Inputs
from opscope.ops.tree import wrapper_chain
from opscope.tuning import loading
from opscope.tuning.conf import read_conf
from opscope.tuning.folder import JOURNAL
from opscope.tuning.goal import Goal, checked_number
from opscope.tuning.journal import Journal
from opscope.tuning.settings import Asked


def tune(
    model: nn.Module,
    calibration: Iterable[Inputs] | None = None,
    evaluate: Callable[[Any], float] | None = None,
    max_loss: float = Goal.max_loss,
    relative: bool = False,
    *,
    data: Iterable[Any] | None = None,
    metric: Any = None,
    higher_is_better: bool | None = None,
    max_trials: int | None = None,
    max_seconds: float | None = None,
    workspace: PathLike | None = None,
    config: PathLike | None = None,
    plan: PathLike | None = None,
) -> Tuned:
    """Find the fastest model for this CPU whose score drops by at most `max_loss`.

    Args:
        model: It is left as it is.
        calibration: A list of inputs, or a DataLoader. By default, a sample of `data`.
        evaluate: Takes a model and returns its score. With neither this nor `data`, the loss is
            measured against the original on `calibration`: the mean KL divergence of logits, or
            else the mean of 1 - cosine.
        max_loss: The drop allowed, in the score's units.
        relative: Take `max_loss` as a share of the original's score.
        data: Batches of (inputs, labels), or of dicts with "labels", to score on.
        metric: A function of (output, labels); an object with update(output, labels), reset() and
            result(); or "accuracy", "perplexity", "agreement", "kl" or "cosine".
        higher_is_better: Of your own score. True by default.
        max_trials: How many plans may be scored. 40 by default.
        max_seconds: No trial starts that would end later than this.
        workspace: A folder for the search's state. The same call resumes from it.
        config: A Neural Compressor conf.yaml.
        plan: A plan.yaml to build and score, with no search.

    Raises:
        InputError: If an argument cannot be used.
    """
    require_module(model)
    for device in {str(p.device) for p in model.parameters() if not p.is_cpu}:
        raise InputError(f"model: it is on {device}, and tuning is for the CPU; pass model.cpu()")
    if evaluate is not None and not callable(evaluate):
        raise InputError(f"evaluate: {evaluate!r} is no function; give one that scores a model")
    if evaluate is not None and (data is not None or metric is not None):
        raise InputError("evaluate: it scores a model by itself; leave out data and metric, or it")
    if calibration is None and data is None:
        raise InputError("calibration: it is missing; give a list of the model's inputs")
    asked = Asked(
        # By identity: a 0.01 that the user typed overrules a conf.yaml, and the default does not.
        max_loss=None if max_loss is Goal.max_loss else checked_number("max_loss", max_loss),
        relative=relative,
        higher_is_better=higher_is_better,
        max_trials=None if max_trials is None else int(checked_number("max_trials", max_trials, 1)),
        max_seconds=None if max_seconds is None else checked_number("max_seconds", max_seconds, 0),
        workspace=_path(workspace),
        plan=_path(plan),
        conf=None if config is None else read_conf(Path(config).expanduser()),
    )
    folder = asked.folder()
    job = job_for(wrapper_chain(model)[-1], calibration, evaluate, data, metric, asked)
    tuned = carry_out(job, partial(Journal, folder, force=False))
    if folder is not None and plan is None and tuned.report["stopped_by"] is None:
        (folder / JOURNAL).unlink(missing_ok=True)
    return tuned


def load_model(folder: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Load a tuned model, on any CPU.

    Args:
        folder: What `tuned.save` or `opscope tune` wrote.
        model: An instance of the original's class, which is left as it is. Hugging Face models
            need none. Its weights matter only to a plan that has been edited.

    Raises:
        InputError: If the folder is damaged, or its plan asks for what cannot be built.
    """
    if model is not None:
        require_module(model)
        model = wrapper_chain(model)[-1]
    return loading.load(Path(folder).expanduser(), model)


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given).expanduser()
