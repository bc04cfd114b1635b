"""`opscope inspect`."""

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering


def inspect(
    words: target.Words = None,
    model: target.Model = None,
    data: target.Data = None,
    max_rows: target.MaxRows = None,
    dtype: target.Dtype = None,
    device: target.Device = None,
    generate: target.Generate = None,
    trust_remote_code: target.Trust = False,
    root: target.Root = None,
    out: target.Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Show each layer's output and time.

    TARGET is a Hugging Face name or folder, script.py ARGS, or -m MODULE ARGS.
    """
    from opscope.api.inspection import read_inspection
    from opscope.api.options import Options
    from opscope.api.targets import record
    from opscope.report.text import next_command

    with answering(as_json) as answer:
        chosen = target.parse_target(
            words,
            model,
            data=data,
            max_rows=max_rows,
            dtype=dtype,
            device=device,
            generate=generate,
            trust_remote_code=trust_remote_code,
        )
        recorded = record(chosen, out, Options(kind="inspect", depth="layer", root=root), force)
        answer.leave_to_rank_0(recorded.exit_code)

        inspection = read_inspection(recorded.folder, recorded.title)
        lines = [repr(inspection)]
        if inspection.layers:
            layer = inspection.first_non_finite() or max(inspection.layers, key=lambda x: x.share)
            inside = f"in:{layer.name}"
            rerun = [*(["--root", root] if root else []), *target.target_words(chosen)]
            lines.append(next_command("dump", "--depth", "kernel", "--only", inside, *rerun))
        answer.give(vars(inspection), lines, recorded.exit_code)
