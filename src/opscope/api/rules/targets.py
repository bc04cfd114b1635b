"""`opscope run`: a command's TARGET under rules."""

import tempfile
from pathlib import Path

from opscope.api.rules.files import load_features, request_of
from opscope.api.running.ending import raise_refusal
from opscope.api.running.options import Options
from opscope.api.running.programs import Program
from opscope.api.running.targets import Recorded, Target, record, refuse_root
from opscope.inputs.model_request import ModelRequest
from opscope.precision.explanation import Explanation
from opscope.report.progress import with_progress
from opscope.store.folder import check_free
from opscope.store.run import RunFolder


def run_under_rules(target: Target, out: Path | None, options: Options, force: bool) -> Recorded:
    load_features(options.features)
    request_of(options).read()  # A fault in the file must not wait for the model to load.
    if not isinstance(target, Program):
        return _run_model(target, out, options, force)
    recorded = record(target, out, options, force)
    raise_refusal(recorded.folder)
    return recorded


def explain_target(target: Target, options: Options) -> tuple[Explanation | None, int]:
    """Run the model's first forward pass, and no more. Return the program's exit code too."""
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        recorded = run_under_rules(target, Path(scratch, "run"), options, force=False)
        found = RunFolder(recorded.folder).recorded("explanation")
        return (Explanation.from_json(found[0]), 0) if found else (None, recorded.exit_code)


def _run_model(request: ModelRequest, out: Path | None, options: Options, force: bool) -> Recorded:
    """Each batch is a step, forward and backward. Nothing is trained."""
    refuse_root(options.root)
    check_free(out, force)

    import torch

    from opscope.api.rules.ruling import ruling
    from opscope.api.running.sample_loss import sample_loss
    from opscope.api.running.tuned_models import load
    from opscope.ops.arguments import outputs

    loaded = load(request)
    with ruling(loaded.model, out, options, force, label=request.name) as session:
        for batch in with_progress(loaded.batches[:1] if options.explain else loaded.batches):
            with torch.set_grad_enabled(not request.generate):
                result = loaded.run(batch)
                if not options.explain and any(t.requires_grad for _, t in outputs(result).tensors):
                    sample_loss(result).backward()
                    loaded.model.zero_grad()
            session.end_step()
    return Recorded(session.recording.folder, f"{request.name} on {loaded.description}", 0)
