"""`opscope inspect`, on a command's TARGET."""

from pathlib import Path

from opscope.api.dumps.halting import wait_for_ranks
from opscope.api.inspections.finishing import check_out
from opscope.api.inspections.stages import Stages
from opscope.api.running.options import Options
from opscope.api.running.programs import Program
from opscope.api.running.targets import Recorded, Target, record, refuse_root
from opscope.inputs.model_request import ModelRequest
from opscope.store.launch import current_launch
from opscope.store.run import RunFolder


def record_inspection(target: Target, out: Path | None, options: Options, force: bool) -> Recorded:
    check_out(out, force)
    if not isinstance(target, Program):
        return _record_model(target, out, options, force)
    recorded = record(target, out, options, force)
    # A launcher must hear of a failure at once.
    if not recorded.exit_code and not current_launch().rank:
        wait_for_ranks(RunFolder(recorded.folder))
    return recorded


def _record_model(
    request: ModelRequest, out: Path | None, options: Options, force: bool
) -> Recorded:
    refuse_root(options.root)
    stages = Stages()
    with stages.loading(request.name):
        from opscope.api.inspections.inspecting import record_calls
        from opscope.api.inspections.subject import Subject
        from opscope.api.running.tuned_models import load

        loaded = load(request)

    def subject(number: int) -> Subject:
        batch = loaded.batches[number]
        return Subject(loaded.model, lambda: loaded.run(batch))

    subjects = map(subject, range(len(loaded.batches)))
    folder = record_calls(subjects, out, options, force, request.name, stages)
    return Recorded(folder, f"{request.name} on {loaded.description}", 0)
