"""`opscope dump`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import target
from opscope.cli.answer import Answer, Force, Json, answering
from opscope.cli.options import MaxSize, Only, repeated


def dump(
    words: target.Words = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="statistics (the default); tensor or all stores values too."
        ),
    ] = None,
    depth: Annotated[
        str | None, typer.Option(metavar="NAME", help="layer, module (the default) or kernel.")
    ] = None,
    only: Only = None,
    backward: Annotated[bool, typer.Option("--backward", help="Record gradients too.")] = False,
    until_nan: Annotated[
        bool,
        typer.Option("--until-nan", help="Stop at the first op that makes NaN or Inf; name it."),
    ] = False,
    ignore: Annotated[
        list[str] | None, repeated("NAME", "With --until-nan: an op whose NaN is discarded.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A JSON file that decides instead, and is reloaded live."
        ),
    ] = None,
    format: Annotated[
        str, typer.Option(metavar="NAME", help="opscope; or atb, to add msProbe's tree.")
    ] = "opscope",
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
    """Record the statistics or the values of every op.

    TARGET is script.py ARGS, -m MODULE ARGS, --model ID, or -- llama-cli ARGS.
    """
    from opscope.api.running.executables import Executable
    from opscope.api.running.options import Options, parse_size
    from opscope.api.running.targets import record
    from opscope.messages import printable
    from opscope.report.dumps import render_totals
    from opscope.report.text import next_command, short_path
    from opscope.store.run import RunFolder
    from opscope.values.overview import totals_of

    with answering(as_json) as answer:
        chosen = target.parse_target(
            words,
            model,
            allow_executable=True,
            data=data,
            max_rows=max_rows,
            dtype=dtype,
            attention=attention,
            device=device,
            generate=generate,
            trust_remote_code=trust_remote_code,
        )
        typed = {"task": task, "depth": depth, "format": format}
        choices: dict[str, Any] = {
            name: value.strip().lower() for name, value in typed.items() if value is not None
        }
        options = Options(
            only=tuple(only or ()),
            backward=backward,
            until_nan=until_nan,
            ignore=tuple(ignore or ()),
            config=None if config is None else str(config.absolute()),
            max_bytes=parse_size(max_size),
            root=root,
            **choices,
        )
        if isinstance(chosen, Executable):
            from opscope.api.llama.dumping import record_dump

            recorded = record_dump(chosen, out, options, force)
        else:
            recorded = record(chosen, out, options, force)
        if until_nan:
            _answer_until_nan(answer, recorded.folder, recorded.exit_code)
        answer.leave_to_rank_0(recorded.exit_code)

        totals = totals_of(RunFolder(recorded.folder))
        lines = render_totals(totals)
        atb = totals.folder / "atb_dump_data" if options.format == "atb" and totals.ops else None
        if atb:
            lines.append(printable(f"ATB's tree: {short_path(atb)}"))
        if totals.ops:
            suspect = ["--only", totals.first_non_finite] if totals.first_non_finite else []
            lines.append(next_command("show", short_path(totals.folder), *suspect))
        answer.give(vars(totals) | {"atb": atb}, lines, recorded.exit_code)


def _answer_until_nan(answer: Answer, folder: Path, program_code: int) -> None:
    from opscope.api.dumps.halting import has_origin, taking_turns
    from opscope.report.nans import render_outcome
    from opscope.store.run import RunFolder
    from opscope.values.nan.outcome import outcome_of

    with taking_turns(folder) as is_speaker:
        if not is_speaker:
            raise typer.Exit(1 if has_origin(folder) else program_code)
        outcome = outcome_of(RunFolder(folder))
        if outcome is None:
            data = {"folder": folder, "rounds": 0, "is_complete": False, "origin": None}
            answer.give(data, ["Nothing was checked, since no model ran."], program_code or 2)
        else:
            # A search that broke off must not pass for a clean run.
            code = 1 if outcome.origin else program_code or (0 if outcome.is_complete else 2)
            answer.give(vars(outcome), render_outcome(outcome), code)
