"""Compares a Hugging Face model with itself in another dtype, attention or device."""

from dataclasses import replace

import torch
from torch import nn

from opscope.api.diffs.comparing import compare_contestants
from opscope.api.diffs.contestant import Contestant
from opscope.api.running.sample_loss import sample_loss
from opscope.api.running.tuned_models import load
from opscope.errors import InputError
from opscope.inputs.hub import LoadedModel, check_options
from opscope.inputs.model_request import ModelRequest
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.rerun.model_replay import ModelReplay
from opscope.values.diff.search import Request

# Rerun all at once, rows would have to fit in memory together. Beyond this, they go one by one.
_MAX_ROWS_AT_ONCE = 4


def compare_variants(
    reference: ModelRequest,
    candidate: ModelRequest,
    compiled: bool,
    backward: bool,
    request: Request,
) -> Outcome:
    backward = backward or any(selector.needs_backward for selector in request.only)
    if reference.generate and backward:
        raise InputError("--generate computes no gradients; leave out either it or --backward")
    check_options(reference)
    try:
        check_options(candidate)
    except InputError as error:
        raise InputError(str(error).replace("--", "--candidate-", 1)) from None

    loaded = load(reference), load(candidate)
    if compiled:
        loaded[1].model.compile()
    ours, theirs = (_contestant(each, backward) for each in loaded)
    drive = ours.run if len(loaded[0].batches) <= _MAX_ROWS_AT_ONCE else None
    return compare_contestants(
        ours, theirs, replace(request, replay=ModelReplay(ours.model, drive))
    )


def _contestant(loaded: LoadedModel, backward: bool) -> Contestant:
    def run(model: nn.Module) -> object:
        result = None
        for batch in loaded.batches:
            result = loaded.run(batch, model)
            if torch.is_grad_enabled():
                sample_loss(result).backward()
                model.zero_grad()
        return result

    return Contestant(loaded.model, run, backward)
