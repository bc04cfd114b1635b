"""`opscope.inspect`."""

from typing import TYPE_CHECKING, overload

import torch
from torch import nn

from opscope.api.dumps.dumping import PathLike, recording, require_module
from opscope.api.inspections.reading import read_inspection
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.inputs.calling import Inputs, as_arguments, spare_copy, state_kept
from opscope.report.inspection import Inspection

if TYPE_CHECKING:
    from opscope.report.harms import Harms


@overload
def inspect(
    model: nn.Module, inputs: Inputs, out: PathLike | None = None, *, force: bool = False
) -> Inspection: ...


@overload
def inspect(
    model: nn.Module,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    recipe: str,
    keep: int | None = None,
    force: bool = False,
) -> "Harms": ...


def inspect(
    model: nn.Module,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    recipe: str | None = None,
    keep: int | None = None,
    force: bool = False,
) -> "Inspection | Harms":
    """Run the model without gradients, and return each layer's output statistics and time.

    The model runs twice, since a first call is slow. Its buffers and the random number
    generators are put back after each.

    Args:
        model: Any module, wrapped or not.
        inputs: A dict of keyword arguments, a tuple of positional ones, or a tensor.
        out: The run's folder; by default a new one under `opscope-runs/`.
        recipe: Instead, rank the GEMMs by the harm that this recipe does to the output and the
            gradients, and write a rules file that keeps the worst in high precision.
        keep: How many GEMMs that file keeps; by default those that stand out.
        force: Replace a run that is in `out`.
    """
    require_module(model)
    args, kwargs = as_arguments(inputs)
    if recipe is not None:
        from opscope.api.harms.harming import harms_of_call

        options = Options(kind="harm", recipe=recipe, keep=keep)
        return harms_of_call(model, (args, kwargs), out, options, force, type(model).__name__)
    if keep is not None:
        raise InputError("keep is for a recipe; give one, or leave it out")
    with torch.no_grad():
        # The warm-up may write to its inputs, or fill their cache. Without a copy there is none.
        if (spare := spare_copy((args, kwargs))) is not None:
            with state_kept(model):
                model(*spare[0], **spare[1])
        options = Options(kind="inspect", depth="layer")
        with state_kept(model), recording(model, out, options, force) as session:
            model(*args, **kwargs)
    return read_inspection(session.recording.folder, type(model).__name__)
