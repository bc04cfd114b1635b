"""`opscope diff`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.cli.options import Limit, repeated
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest


def diff(
    reference: Annotated[
        Path | None, typer.Argument(metavar="REFERENCE", help="The run that is right.")
    ] = None,
    candidate: Annotated[
        Path | None, typer.Argument(metavar="CANDIDATE", help="The run in doubt.")
    ] = None,
    replay: Annotated[
        str | None, typer.Option(metavar="ID", help="The reference's model, to rerun each op.")
    ] = None,
    names: Annotated[
        list[str] | None, repeated("A=B|FILE", "The reference's A is the candidate's B.")
    ] = None,
    precision: Annotated[
        list[str] | None, repeated("[NAME=]FORMAT", "Declare quantisation, as int8.")
    ] = None,
    only: Annotated[list[str] | None, repeated("NAME", "Judge just these ops.")] = None,
    ignore: Annotated[list[str] | None, repeated("NAME", "Do not judge these ops.")] = None,
    model: target.Model = None,
    candidate_model: Annotated[
        str | None, typer.Option(metavar="ID", help="Another checkpoint.")
    ] = None,
    candidate_dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="As bf16 or fp16.")
    ] = None,
    candidate_attention: Annotated[
        str | None, typer.Option(metavar="NAME", help="As eager or sdpa.")
    ] = None,
    candidate_device: Annotated[str | None, typer.Option(metavar="NAME", help="As cuda.")] = None,
    candidate_compile: Annotated[
        bool, typer.Option("--candidate-compile", help="Use torch.compile on it.")
    ] = False,
    backward: Annotated[bool, typer.Option("--backward", help="Compare gradients too.")] = False,
    data: target.Data = None,
    max_rows: target.MaxRows = None,
    dtype: target.Dtype = None,
    attention: target.Attention = None,
    device: target.Device = None,
    generate: target.Generate = None,
    trust_remote_code: target.Trust = False,
    limit: Limit = 8,
    out: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="Save it: .html, .json, .csv, or a folder for the last two.",
        ),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Name the op at fault, and tell a bug from rounding.

    Give two runs (ours, ATB trees, msProbe's dump.json, .npz or .safetensors), or --model ID and
    how the candidate differs from it, or a model and a run of llama.cpp. Two profiles show what
    got faster or slower, two workloads where their collectives differ, and two results of
    `opscope bench` what one machine gains over the other.
    """
    from opscope.api.diffs.kinds import differ_for
    from opscope.api.diffs.options import request_of
    from opscope.api.llama.diffing import is_llama_folder, is_model_for
    from opscope.report.diff_files import check_output, write_diff
    from opscope.report.diffs import Diff, describe_diff, focus_on, render_diff
    from opscope.report.text import next_command, short_path

    with answering(as_json) as answer:
        options: dict[str, Any] = {
            "names": _name_map(names or []),
            "precision": dict(_declaration(typed) for typed in precision or ()),
            "only": only,
            "ignore": ignore,
        }
        request = request_of(**options)
        check_output(out, force)
        loading: dict[str, Any] = {
            "dtype": dtype,
            "attention": attention,
            "device": device,
            "trust_remote_code": trust_remote_code,
        }
        running: dict[str, Any] = {"data": data, "max_rows": max_rows, "generate": generate}
        changes: dict[str, Any] = {
            "name": candidate_model,
            "dtype": candidate_dtype,
            "attention": candidate_attention,
            "device": candidate_device,
        }
        changes = {name: value for name, value in changes.items() if value is not None}

        against = None  # a model, to be run on the tokens of a run of llama.cpp
        if model is not None and candidate is None and is_llama_folder(reference):
            against, candidate, model = model, reference, None
        elif model is None and is_model_for(reference, candidate):
            against = str(reference)

        if model is None:
            if reference is None or candidate is None:
                raise InputError(
                    "nothing to compare; give two runs, or --model ID --candidate-dtype bf16"
                )
            live = {f"candidate_{name.replace('name', 'model')}": True for name in changes}
            live |= running | {"candidate_compile": candidate_compile, "backward": backward}
            _refuse(live if against else {}, "cannot apply; the model is run as llama.cpp was")
            _refuse(live, "is for --model; stored runs are compared as they are")
            _refuse({} if replay or against else loading, "is for --model or --replay")
            _refuse({"replay": against and replay}, "is for a stored reference; a model is rerun")
            flags = {f"--{name}": value for name, value in (options | {"replay": replay}).items()}
            if against is None and (differ := differ_for(reference, candidate, flags)):
                finding = differ.compare(reference, candidate, request)
                differ.save(finding, out)
                answer.give(*differ.view(finding, limit or None), _exit_code(finding.verdict))
            from opscope.api.diffs.diffing import diff as diff_runs

            if against is not None:
                from opscope.inputs.hub import load_alone

                alone = load_alone(ModelRequest(against, **loading))
                found = diff_runs(alone, candidate, **options)
            else:
                replayed = _load(replay, loading, reference, candidate)
                found = diff_runs(reference, candidate, replay=replayed, **options)
            assert isinstance(found, Diff)
            follow_up = ["show", short_path(candidate)]
        else:
            if reference is not None or replay is not None:
                given = reference or "--replay"
                raise InputError(
                    f'both --model and "{given}" were given; record the model with `opscope dump '
                    "--model ID --task tensor`, then give both runs and --replay ID"
                )
            if not changes and not candidate_compile:
                raise InputError(
                    "--model needs a candidate; add --candidate-dtype, --candidate-attention, "
                    "--candidate-device, --candidate-model or --candidate-compile"
                )
            from opscope.api.diffs.variants import compare_variants

            ours = ModelRequest(model, **loading, **running)
            theirs = replace(ours, **changes)
            found = Diff(compare_variants(ours, theirs, candidate_compile, backward, request))
            follow_up = ["dump", *target.target_words(theirs)]

        write_diff(found, out)
        data_out, lines = describe_diff(found, limit or None), render_diff(found, limit or None)
        if not data_out["settle_with"]:
            if candidate_compile:
                lines.append("A dump runs it uncompiled, to show what compiled code should give.")
            lines.append(next_command(*follow_up, *focus_on(found.finding)))
        answer.give(data_out, lines, _exit_code(found.verdict))


def _exit_code(verdict: str) -> int:
    return int(verdict in ("fault", "differs"))


def _refuse(options: dict[str, Any], why: str) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} {why}")


def _load(name: str | None, settings: dict[str, Any], *runs: Path) -> Any:
    if name is None:
        return None
    from opscope.api.runs import open_store

    for run in runs:  # A wrong path is found sooner than a model is loaded.
        open_store(run, salvage=True)

    from opscope.api.running.tuned_models import load_alone

    try:
        return load_alone(ModelRequest(name, **settings))
    except InputError as error:
        raise InputError(str(error).replace("--model", "--replay", 1)) from None


def _name_map(typed: list[str]) -> dict[str, str]:
    from opscope.api.diffs.options import read_names

    names: dict[str, str] = {}
    for entry in typed:
        ours, is_pair, theirs = entry.partition("=")
        names |= (
            {ours: theirs} if is_pair and not Path(entry).is_file() else read_names(Path(entry))
        )
    return names


def _declaration(typed: str) -> tuple[str, str]:
    place, _, name = typed.rpartition("=")
    return place or "in:.", name
