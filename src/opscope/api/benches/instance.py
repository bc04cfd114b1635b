"""The program that each instance of `opscope bench` runs. It is pinned before it imports torch."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.messages import counted
from opscope.tuning.bench.instance import Work, serve

if TYPE_CHECKING:
    from opscope.inputs.hub import LoadedModel


def load_work(settings: dict[str, Any], threads: int) -> Work:
    import torch

    from opscope.api.running.tuned_models import load
    from opscope.inputs import hub
    from opscope.tuning.folder import is_tuned
    from opscope.tuning.loading import load_source

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    request = ModelRequest(**settings["request"])
    request = replace(request, data=request.data and Path(request.data))
    if settings["precision"] == "fp32" and is_tuned(request.name):
        source = replace(request, name=settings["source"])
        loaded = hub.load(request, load_source(source, Path(request.name).expanduser()))
    else:
        loaded = load(request)
    if settings["precision"] == "fp32":
        # Weights that are mapped from their file would be shared, even across sockets.
        for parameter in loaded.model.parameters():
            parameter.data = parameter.data.clone()
    elif not is_tuned(request.name):
        loaded = _untuned_int8(loaded)

    def repeated(value: Any) -> Any:
        is_rows = isinstance(value, torch.Tensor) and value.dim()
        return torch.cat([value] * settings["batch_size"]) if is_rows else value

    batches = [{name: repeated(value) for name, value in row.items()} for row in loaded.batches]
    rows = [len(next(iter(batch.values()))) for batch in batches]
    generating = f", generating {counted(request.generate, 'token')}" if request.generate else ""
    calls = [partial(loaded.run, batch) for batch in batches]
    return Work(calls, rows, loaded.description + generating)


def _untuned_int8(loaded: "LoadedModel") -> "LoadedModel":
    from opscope.int8.calibration import calibrate
    from opscope.int8.fused import fuse
    from opscope.int8.survey import survey
    from opscope.int8.swapping import quantize
    from opscope.ops.choice import Choice

    original, samples = loaded.model, loaded.batches[:1]
    choice = Choice("int8")
    plan = {path: choice for path, op in survey(original).ops.items() if not op.refusal(choice)}
    try:
        calibrations = calibrate(original, samples)
    except (ValueError, TypeError) as error:  # What `generate()` takes may not do for `forward`.
        raise InputError(f"it could not be calibrated ({error}); bench a tuned folder") from error
    model = quantize(original, plan, calibrations)
    fuse(model, original, samples)
    return replace(loaded, model=model)


if __name__ == "__main__":
    serve(load_work)
