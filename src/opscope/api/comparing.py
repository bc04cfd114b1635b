"""`opscope.compare`."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opscope.api.contestant import Contestant
from opscope.api.diff_options import Names, Precisions, Selectors, request_of
from opscope.api.diffing import searched
from opscope.api.dumping import require_module
from opscope.api.narrowing import opened_at
from opscope.errors import InputError
from opscope.inputs.calling import Inputs
from opscope.ops.identity import path_name
from opscope.ops.roots import Roots
from opscope.report.diff_files import check_output, write_diff
from opscope.report.diffs import Diff
from opscope.torch_private import compiling_without_limit
from opscope.values.diff.model_replay import ModelReplay
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.precision import Declared
from opscope.values.diff.search import Request

Run = Inputs | Callable[[Any], object]


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    inputs: Run,
    *,
    candidate_inputs: Run | None = None,
    backward: bool = False,
    names: Names = None,
    precision: Precisions = None,
    only: Selectors = None,
    ignore: Selectors = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Diff:
    """Run two models, and name the first op of the candidate that rounding does not explain.

    Both start from the same random state. Their buffers and gradients are put back afterwards.

    Args:
        reference: The model that is taken to be right. It is run several times.
        candidate: The model in doubt, wrapped or compiled or not.
        inputs: A dict of keyword arguments, a tuple of positional ones, or a tensor; these are
            moved to the candidate's device and dtype. Or a function that is given a model and
            runs it, as `lambda model: model.generate(**batch)`.
        candidate_inputs: The candidate's, where they are padded or decoded in another way.
        backward: Compare gradients too. A function must then call `backward()` itself.
        names: Parts of the reference's paths, and what the candidate calls them; or a file of them.
        precision: Quantisation that the dtypes do not show, as "int8" or {"*.mlp": "int8"}.
        only: Names or patterns of the ops to judge; by default all.
        ignore: Those not to judge, such as an op that is meant to differ.
        out: Where to save the answer: a .json or .csv file, or a folder for both.
        force: Replace what is there.

    Raises:
        InputError: If an argument cannot be used, or the models have no op in common.
    """
    require_module(reference, "reference")
    require_module(candidate, "candidate")
    request = request_of(names, precision, only, ignore)
    check_output(out, force)
    backward = backward or any(selector.needs_backward for selector in request.only)
    ours = Contestant(reference, inputs, backward)
    theirs = Contestant(
        candidate,
        inputs if candidate_inputs is None else candidate_inputs,
        backward,
        like=reference,
    )
    found = Diff(
        compare_contestants(ours, theirs, replace(request, replay=ModelReplay(reference, ours.run)))
    )
    write_diff(found, out)
    return found


def compare_contestants(reference: Contestant, candidate: Contestant, request: Request) -> Outcome:
    request = replace(
        request, declared=_with_own_quantisation(request.declared, reference.model, candidate.model)
    )
    # On disk, since a large model's activations need not fit beside it.
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        ours = reference.record(Path(scratch, "reference"))
        if reference.error is not None:
            raise reference.error

        def judge(contestant: Contestant, folder: str) -> Outcome:
            theirs = contestant.record(Path(scratch, folder))
            try:
                outcome = searched(ours, theirs, request)
            except InputError:
                if contestant.error is None:
                    raise
                raise contestant.error from None
            if contestant.error is not None and outcome.verdict != "fault":
                raise contestant.error
            return outcome

        outcome = judge(candidate, "candidate")
        if candidate.was_changed_by_observing:
            notice = "the compiled candidate gave another result while it was observed, so what was compared is not what runs"
            verdict = "fault" if outcome.verdict == "fault" else "differs"
            return replace(outcome, verdict=verdict, notices=[notice, *outcome.notices])

        for depth in range(1000):
            path = (
                outcome.finding.candidate_path
                if outcome.verdict == "fault" and outcome.finding
                else None
            )
            opened = None if path is None else opened_at(candidate.model, path)
            if path is None or opened is None:
                break
            candidate = candidate.with_model(opened)
            with compiling_without_limit():
                narrower = judge(candidate, f"narrowed-{depth}")
            name = f'"{path_name(path)}"' if path else "the model"
            if narrower.verdict != "fault":
                notice = f"the fault is gone when the parts of {name} are compiled one by one"
                return replace(outcome, notices=[notice, *outcome.notices])
            notice = f"narrowed down by compiling the parts of {name} one by one"
            outcome = replace(
                narrower,
                notices=[notice, *(n for n in narrower.notices if "runs compiled" not in n)],
            )
        return outcome


def _with_own_quantisation(declared: Declared, *models: nn.Module) -> Declared:
    """torch's quantised modules take and return floats, and say what they are by their class."""
    found: Mapping[str, str] = {
        unit.path: "int8"
        for model in models
        for unit in Roots(model).units()
        if ".quantized." in type(unit.module()).__module__
        and type(unit.module()).__module__.startswith(torch.__name__)
    }
    return declared.with_paths(found) if found else declared
