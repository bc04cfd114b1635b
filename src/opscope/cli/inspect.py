"""`opscope inspect`."""

from typing import Annotated

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.errors import InputError


def inspect(
    words: target.Words = None,
    recipe: Annotated[
        str | None,
        typer.Option(help="Rank the GEMMs by the harm of this recipe, as fp8, and write rules."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="With --recipe: keep N GEMMs in high precision.")
    ] = None,
    at_step: Annotated[
        int | None, typer.Option(metavar="N", help="With --recipe: train until step N first.")
    ] = None,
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
    """Show each layer's output and time, or the harm that a recipe does to it.

    TARGET is a Hugging Face name or folder, script.py ARGS, or -m MODULE ARGS.
    """
    from opscope.api.inspections.reading import read_inspection
    from opscope.api.running.options import Options
    from opscope.api.running.targets import record
    from opscope.report.text import next_command, short_path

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
        rerun = [*(["--root", root] if root else []), *target.target_words(chosen)]
        if recipe is not None:
            from opscope.api.harms.targets import harms_of_target

            options = Options(
                kind="harm", recipe=recipe, keep=keep, at_step=at_step or 0, root=root
            )
            harms, code = harms_of_target(chosen, out, options, force)
            answer.leave_to_rank_0(code)
            if harms is None:
                problem = "nothing was ranked, as the program failed"
                answer.give({"error": problem}, [problem], code)
            else:
                onward = next_command("run", "--rules", short_path(harms.rules), *rerun)
                answer.give(vars(harms), [repr(harms), onward], code)
        for option, value in {"--keep": keep, "--at-step": at_step}.items():
            if value is not None:
                raise InputError(f"{option} is for --recipe; give one, or leave it out")

        recorded = record(chosen, out, Options(kind="inspect", depth="layer", root=root), force)
        answer.leave_to_rank_0(recorded.exit_code)

        inspection = read_inspection(recorded.folder, recorded.title)
        lines = [repr(inspection)]
        if inspection.layers:
            layer = inspection.first_non_finite() or max(inspection.layers, key=lambda x: x.share)
            inside = f"in:{layer.name}"
            lines.append(next_command("dump", "--depth", "kernel", "--only", inside, *rerun))
        answer.give(vars(inspection), lines, recorded.exit_code)
