"""Records a command's TARGET: a program, or a Hugging Face model."""

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.api.dumps.halting import has_origin, wait_for_ranks
from opscope.api.running.attach import environment_for
from opscope.api.running.options import Options
from opscope.api.running.prepare import check_options
from opscope.api.running.programs import Program
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.messages import say
from opscope.report.progress import with_progress
from opscope.store.folder import check_free, create_run
from opscope.store.launch import current_launch
from opscope.store.leftovers import finish_dead_ranks
from opscope.store.run import RunFolder

if TYPE_CHECKING:
    from opscope.inputs.hub import LoadedModel

Target = Program | ModelRequest
# What a profile of a --model measures, unless it is told.
_FORWARD_CALLS, _GENERATIONS = 5, 2


@dataclass(frozen=True)
class Recorded:
    folder: Path
    title: str
    exit_code: int


def record(target: Target, out: Path | None, options: Options, force: bool) -> Recorded:
    if isinstance(target, Program):
        return _record_program(target, out, options, force)
    return _record_model(target, out, options, force)


def _record_program(program: Program, out: Path | None, options: Options, force: bool) -> Recorded:
    program.check()
    if options.rounds is not None:
        raise InputError("--rounds counts the calls of a --model; a script makes its own")
    check_options(options)
    if overruled := options.overruled():
        say(overruled)
    folder = create_run(out, options.kind, program.name, force)
    environment = environment_for(folder, replace(options, is_supervised=True))
    code = program.run(environment, (lambda: has_origin(folder)) if options.until_nan else None)

    store = RunFolder(folder)
    finish_dead_ranks(store)
    launch = current_launch()
    # After a plain failure, the launcher must hear of it at once.
    if options.until_nan and not launch.rank and (not code or has_origin(folder)):
        wait_for_ranks(store)
    problems = [] if options.config or launch.rank else _unmatched_everywhere(store)
    for problem in problems:
        say(problem)
    # Under a launcher, another rank may still be running, and may yet match.
    if problems and (options.only or options.root) and launch.world_size == 1:
        code = code or 2
    return Recorded(folder, " ".join(program.words), code)


def _unmatched_everywhere(store: RunFolder) -> list[str]:
    records = [store.rank_record(rank) for rank in store.ranks()]
    problems = [record["unmatched"] for record in records if record["model"]]
    if not problems:
        return ["no torch.nn.Module was called, or only from compiled code"]
    return [text for name, text in problems[0].items() if all(name in p for p in problems)]


def refuse_root(root: str | None) -> None:
    """For a --model, which is the only one."""
    if root is not None:
        raise InputError("--root chooses among a script's models; leave it out with --model")


def _record_model(
    request: ModelRequest, out: Path | None, options: Options, force: bool
) -> Recorded:
    refuse_root(options.root)
    if request.generate and options.settings().backward:
        raise InputError("--generate computes no gradients; leave out either it or --backward")
    check_free(out, force)
    if options.kind == "profile":
        return _profile_model(request, out, options, force)

    from opscope.api.dumps.dumping import recording
    from opscope.api.running.tuned_models import load
    from opscope.values.nan.watch import Halt

    loaded = load(request)
    with (
        recording(loaded.model, out, options, force, label=request.name) as session,
        contextlib.suppress(Halt),
    ):
        for batch in with_progress(loaded.batches):
            _call(loaded, batch, backward=session.wants_backward() and not request.generate)
    code = 2 if session.unmatched and options.config is None else 0
    return Recorded(session.recording.folder, f"{request.name} on {loaded.description}", code)


def _profile_model(
    request: ModelRequest, out: Path | None, options: Options, force: bool
) -> Recorded:
    from opscope.api.profiles.profiling import profiling
    from opscope.api.running.tuned_models import load

    loaded = load(request)
    usual = _GENERATIONS if request.generate else _FORWARD_CALLS
    calls = options.rounds or max(len(loaded.batches), usual)
    measured = list(itertools.islice(itertools.cycle(loaded.batches), calls))
    # A generation is as many rounds as it has tokens.
    warm_ups = math.ceil(
        (1 if options.warm_up is None else options.warm_up) / (request.generate or 1)
    )
    with profiling(loaded.model, out, options, force, label=request.name) as session:
        for batch in with_progress([measured[0]] * warm_ups + measured):
            _call(loaded, batch, backward=options.settings().backward)
    title = f"{request.name} on {loaded.description}"
    return Recorded(session.recording.folder, title, 2 if session.unmatched else 0)


def _call(loaded: "LoadedModel", batch: Any, *, backward: bool) -> None:
    """Its result dies here, or the next round would start with this one's memory."""
    import torch

    from opscope.api.running.sample_loss import sample_loss

    with torch.set_grad_enabled(backward):
        result = loaded.run(batch)
        if backward:
            sample_loss(result).backward()
            loaded.model.zero_grad()
