"""`opscope export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opscope.cli.answer import Answer, Force, Json, answering
from opscope.cli.options import output, repeated
from opscope.errors import InputError
from opscope.messages import counted, printable, say, shell_line, size_text

if TYPE_CHECKING:
    from opscope.store.run import RunFolder

_PROFILE_SUFFIXES = {"perfetto": ".json", "markdown": ".md"}
_FORMATS = {
    "dump": ("atb",),
    "profile": tuple(_PROFILE_SUFFIXES),
    "workload": ("aicb", "simai", "chakra", "opscope"),
}
_CONTENTS = {"dump": "values", "profile": "timings", "workload": "collectives"}


def export(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN_OR_FILE", help="A run's folder, an ATB dump, or a workload file."
        ),
    ],
    format: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="For a dump, atb: msProbe's tree. For a profile, perfetto: a timeline; or "
            "markdown: a table of each round's ops. For a workload, aicb, simai, chakra, or "
            "opscope: a run's folder.",
        ),
    ],
    only: Annotated[list[str] | None, repeated("NAME", "Just these ops of a profile.")] = None,
    rank: Annotated[
        str | None, typer.Option(metavar="N", help="Of a workload: as 3, 0-7, or 0- for all.")
    ] = None,
    out: Annotated[Path | None, output("The folder or file to write.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a run in another tool's format."""
    from opscope.api.runs import open_store

    with answering(as_json) as answer:
        name = format.strip().lower()
        kinds = {each: kind for kind, names in _FORMATS.items() for each in names}
        if name not in kinds:
            raise InputError(
                f'--format: "{format}" is not a format to export to; use {_either([*kinds])}'
            )
        store = open_store(run)
        kind = store.manifest["kind"]
        if kinds[name] != kind:
            fix = f"use --format {_either(_FORMATS[kind])}" if kind in _FORMATS else "give another"
            wanted = kinds[name]
            raise InputError(
                f"{run}: not a {wanted}; a {kind} has no {_CONTENTS[wanted]}, so {fix}"
            )
        if only and kind != "profile":
            raise InputError(f"--only is for profiles; a {kind} is exported whole, so leave it out")
        if rank is not None and kind != "workload":
            raise InputError(f"--rank is for workloads, and {run} is a {kind}; leave it out")
        if kind == "profile":
            _export_profile(answer, store, name, only or [], out, force)
        elif kind == "workload":
            _export_workload(answer, store, name, rank, out, force)
        else:
            _export_atb(answer, store, run.name, out, force)


def _either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _export_workload(
    answer: Answer, store: "RunFolder", format: str, rank: str | None, out: Path | None, force: bool
) -> None:
    from opscope.api.workloads.exports import export_workload
    from opscope.ops.ranges import Ranges
    from opscope.report.text import next_command, short_path
    from opscope.store.events import members_text

    ranks = None if rank is None else Ranges.parse(rank)
    if rank is not None and ranks is None:
        raise InputError(f'--rank: "{rank}" is no rank; write it as 3, 0-7, 0- or 1+4')
    done = export_workload(store, format, out, force, ranks)
    for note in done.notes:
        say(note)
    file = short_path(done.file)
    follow_up = next_command("diff", short_path(store.folder), file)
    if format == "simai":
        gpus = store.manifest["workload"].get("world_size") or "N"
        machine = f"-g {gpus} -g_p_s 8 -nv 360 -nic 48.5 -n_p_s 8"
        follow_up = f"Next: SimAI_analytical -w {shell_line(file)} {machine} -r result-"
    elif format == "chakra":
        trace = file if file.endswith(".et") else f"{file}/workload.{done.ranks[0]}.et"
        follow_up = (
            f"Next: chakra_jsonizer --input_filename {shell_line(trace)} --output_filename et.json"
        )
    rows = counted(done.row_count, "row" if format in ("aicb", "simai") else "event")
    whose = f"rank{'s' * (len(done.ranks) > 1)} {members_text(done.ranks)}"
    answer.give(vars(done), map(printable, [f"{file}: {rows} of {whose}.", follow_up]))


def _export_atb(
    answer: Answer, store: "RunFolder", label: str, out: Path | None, force: bool
) -> None:
    from opscope.formats.atb import export_atb
    from opscope.store.naming import unused_folder

    summary = export_atb(store, out or unused_folder("atb", label), force)
    for note in summary.notes:
        say(note)
    first_round = shell_line(str(summary.round_folders[0]))
    lines = [
        f"{summary.root}: {counted(summary.tensor_count, 'tensor')} of "
        f"{counted(summary.op_count, 'op')}, {size_text(summary.size_bytes)}.",
        f"Next: msprobe compare -m atb -tp {first_round} -gp GOLDEN_ROUND -o compared",
    ]
    answer.give(vars(summary), map(printable, lines))


def _export_profile(
    answer: Answer, store: "RunFolder", format: str, only: list[str], out: Path | None, force: bool
) -> None:
    from opscope.api.profiles.exports import check_file, export_markdown, export_perfetto
    from opscope.ops.selector import parse_selectors
    from opscope.report.text import next_command, short_path
    from opscope.store.naming import unused_folder
    from opscope.timing.choice import Wanted
    from opscope.timing.reader import Reader

    reader = Reader(store, Wanted(parse_selectors(only)))
    file = out or unused_folder(format, store.folder.name) / f"profile{_PROFILE_SUFFIXES[format]}"
    check_file(file, force)
    if format == "perfetto":
        noun, count = "slice", export_perfetto(reader, file)
        follow_up = "Next: open it at https://ui.perfetto.dev"
    else:
        noun, count = "op", export_markdown(reader, file)
        follow_up = next_command("show", short_path(store.folder))
    if dropped := reader.rounds.dropped_events:
        say(f"the run dropped {counted(dropped, 'event')}, which are missing here too")
    lines = [printable(f"{file}: {counted(count, noun)}."), follow_up]
    answer.give({"file": file, "format": format, f"{noun}_count": count}, lines)
