"""`opscope run`."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.cli.options import MaxSize, repeated
from opscope.errors import InputError
from opscope.messages import say


def run(
    words: target.Words = None,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The rules, in YAML; reloaded live.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="none (the default), fp8, fp8_delayed, fp8_block, mxfp8, nvfp4 or int8.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print what each GEMM will get; do not train.")
    ] = False,
    features: Annotated[
        list[Path] | None, repeated("FILE", "Python that registers features or linears.")
    ] = None,
    first_step: Annotated[
        int, typer.Option(metavar="N", help="The first step's number, when training resumes.")
    ] = 0,
    per_rank: Annotated[
        bool, typer.Option("--per-rank", help="Keep each rank's statistics apart.")
    ] = False,
    max_size: MaxSize = None,
    model: target.Model = None,
    data: target.Data = None,
    max_rows: target.MaxRows = None,
    dtype: target.Dtype = None,
    attention: target.Attention = None,
    device: target.Device = None,
    generate: target.Generate = None,
    trust_remote_code: target.Trust = False,
    root: target.Root = None,
    out: target.Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train or run under precision rules, and log statistics.

    TARGET is script.py ARGS, -m MODULE ARGS or --model ID.
    """
    from opscope.api.rules.targets import explain_target, run_under_rules
    from opscope.api.running.options import Options, parse_size
    from opscope.inputs.packages import install_command
    from opscope.precision.history import totals_of
    from opscope.report.explanations import render_explanation
    from opscope.report.rules import render_totals
    from opscope.report.text import next_command, short_path
    from opscope.store.run import RunFolder

    with answering(as_json) as answer:
        chosen = target.parse_target(
            words,
            model,
            data=data,
            max_rows=max_rows,
            dtype=dtype,
            attention=attention,
            device=device,
            generate=generate,
            trust_remote_code=trust_remote_code,
        )
        if rules is None and recipe is None:
            raise InputError("there is nothing to do; give --rules FILE, --recipe NAME, or both")
        options = Options(
            kind="rules",
            rules=None if rules is None else str(rules.absolute()),
            recipe=recipe,
            features=tuple(str(file.absolute()) for file in features or ()),
            first_step=first_step,
            per_rank=per_rank,
            explain=explain,
            max_bytes=parse_size(max_size),
            root=root,
        )
        given = [
            *(("--rules", str(rules)) if rules else ()),
            *(("--recipe", recipe) if recipe else ()),
            *(word for file in features or () for word in ("--features", str(file))),
            *(("--root", root) if root else ()),
            *target.target_words(chosen),
        ]
        if explain:
            if out is not None:
                say(f"--explain writes no run, so {out} is left as it is")
            explanation, code = explain_target(chosen, options)
            answer.leave_to_rank_0(code)
            if explanation is None:
                problem = "the program ended before it called a model, so nothing can be explained"
                answer.give({"error": problem}, [problem], code or 2)
            else:
                lines = [*render_explanation(explanation), next_command("run", *given)]
                answer.give(asdict(explanation), lines)

        recorded = run_under_rules(chosen, out, options, force)
        answer.leave_to_rank_0(recorded.exit_code)
        totals = totals_of(RunFolder(recorded.folder))
        if totals.rows and not find_spec("tensorboard"):
            say(f"to have these in TensorBoard next time, run {install_command('tensorboard')}")
        onward = (
            ("show", short_path(totals.folder)) if totals.rows else ("run", "--explain", *given)
        )
        answer.give(
            vars(totals), [*render_totals(totals), next_command(*onward)], recorded.exit_code
        )
