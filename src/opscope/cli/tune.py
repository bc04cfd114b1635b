"""`opscope tune`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.cli.options import output
from opscope.errors import InputError
from opscope.messages import printable, say


def tune(
    model: Annotated[str, typer.Argument(metavar="ID", help="A Hugging Face name or folder.")],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="TSV, CSV, JSONL, Parquet or text. [default: a built-in sample]"
        ),
    ] = None,
    max_loss: Annotated[
        str | None,
        typer.Option(metavar="X", help="The drop allowed; 1% is relative. [default: 0.01]"),
    ] = None,
    relative: Annotated[
        bool, typer.Option("--relative", help="Take --max-loss as a share of FP32's score.")
    ] = False,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="accuracy, perplexity, agreement, kl or cosine. [default: by the data]",
        ),
    ] = None,
    input_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The input's column; twice for a pair.")
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The labels' column. [default: label]")
    ] = None,
    max_rows: target.MaxRows = None,
    max_trials: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Score at most N plans. [default: 40]")
    ] = None,
    max_seconds: Annotated[
        float | None, typer.Option(metavar="S", min=0, help="Start no trial that ends later.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Neural Compressor conf.yaml.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Build this plan, with no search.")
    ] = None,
    trust_remote_code: target.Trust = False,
    out: Annotated[Path | None, output("The model's folder.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Find the fastest INT8 model for this CPU that meets an accuracy goal, and save it.

    After an interruption, the same command resumes. Exits with 1 if the goal is missed.
    """
    from opscope.inputs.model_request import ModelRequest
    from opscope.report.text import next_command, short_path
    from opscope.tuning.conf import read_conf
    from opscope.tuning.folder import check_free, is_tuned
    from opscope.tuning.settings import Asked

    with answering(as_json) as answer:
        loss, is_percentage = (None, False) if max_loss is None else _parse_loss(max_loss)
        asked = Asked(
            max_loss=loss,
            relative=relative or is_percentage,
            max_trials=max_trials,
            max_seconds=max_seconds,
            workspace=out,
            plan=plan,
            conf=None if config is None else read_conf(config),
        )
        if is_tuned(model):
            raise InputError(f"{model} is tuned already; give the model that it was made from")
        if (out := out or asked.folder()) is not None:
            check_free(out, force, ("config.json",))

        from opscope.api.tunings.files import FileTuning

        request = ModelRequest(model, data, trust_remote_code=trust_remote_code, max_rows=max_rows)
        tuning = FileTuning(request, input_column or (), label_column, metric, asked, out, force)
        try:
            tuned, folder = tuning.run()
        except KeyboardInterrupt:
            say("interrupted; run the same command again to resume")
            raise
        saved = short_path(folder)
        bench = next_command("bench", saved, *(("--config", str(config)) if config else ()))
        lines = [repr(tuned), "", f"Saved in {printable(saved)}", bench]
        answer.give(tuned.report | {"folder": folder.absolute()}, lines, 0 if tuned.met_goal else 1)


def _parse_loss(typed: str) -> tuple[float, bool]:
    from opscope.inputs.numbers import readings

    text = typed.strip()
    found = readings(text.removesuffix("%"))
    loss = found.get(".", found.get(",", math.nan))
    if math.isnan(loss):
        raise InputError(f'--max-loss "{typed}" is no number; write it as 0.004, or as 1%')
    return (loss / 100, True) if text.endswith("%") else (loss, False)
