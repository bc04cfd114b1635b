"""`opscope.compare`."""

import itertools
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from opscope.api.diffs.contestant import Contestant
from opscope.api.diffs.diffing import searched
from opscope.api.diffs.narrowing import narrowed
from opscope.api.diffs.options import Names, Precisions, Selectors, request_of
from opscope.api.dumps.dumping import require_module
from opscope.errors import InputError
from opscope.inputs.calling import Inputs
from opscope.report.diff_files import check_output, write_diff
from opscope.report.diffs import Diff
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.rerun.model_replay import ModelReplay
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
        out: Where to save the answer: a .json or .csv file, a folder for both, or a .html page.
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
    quantised = reference.quantised_modules() | candidate.quantised_modules()
    request = replace(request, declared=request.declared.with_paths(quantised))
    # On disk, since a large model's activations need not fit beside it.
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        ours = reference.record(next(folders))
        if reference.error is not None:
            raise reference.error

        def judge(contestant: Contestant) -> Outcome:
            theirs = contestant.record(next(folders))
            try:
                outcome = searched(ours, theirs, request)
            except InputError as error:
                raise contestant.error or error from None
            if contestant.error is not None and outcome.verdict != "fault":
                raise contestant.error
            return outcome

        outcome = judge(candidate)
        if candidate.was_changed_by_observing:
            return outcome.in_doubt(
                "the compiled candidate gave another result while it was observed, so what was "
                "compared is not what runs"
            )
        return narrowed(outcome, candidate, judge)
