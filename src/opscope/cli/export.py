"""`opscope export`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opscope.cli.answer import Answer, Force, Json, answering
from opscope.errors import InputError
from opscope.messages import counted, printable, say, size_text

if TYPE_CHECKING:
    from opscope.store.run import RunFolder

_PROFILE_SUFFIXES = {"perfetto": ".json", "markdown": ".md"}


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or an ATB dump.")],
    format: Annotated[
        str,
        typer.Option(
            help="For a dump, atb: msProbe's tree. For a profile, perfetto: a timeline; or "
            "markdown: a table of each round's ops."
        ),
    ],
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Just these ops of a profile.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", help="The folder or file to write. [default: new, in opscope-runs/]"
        ),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a run in another tool's format."""
    from opscope.api.runs import open_store

    with answering(as_json) as answer:
        name = format.strip().lower()
        if name not in ("atb", *_PROFILE_SUFFIXES):
            raise InputError(
                f'--format: "{format}" is not a format to export to; use atb, perfetto or markdown'
            )
        store = open_store(run)
        if store.is_profile and name == "atb":
            raise InputError(f"{run}: a profile has no values; use --format perfetto or markdown")
        if name != "atb":
            _export_profile(answer, store, name, only or [], out, force)
        elif only:
            raise InputError("--only is for profiles; a dump is exported whole, so leave it out")
        else:
            _export_atb(answer, store, run.name, out, force)


def _export_atb(
    answer: Answer, store: "RunFolder", label: str, out: Path | None, force: bool
) -> None:
    from opscope.formats.atb import export_atb
    from opscope.store.naming import unused_folder

    summary = export_atb(store, out or unused_folder("atb", label), force)
    for note in summary.notes:
        say(note)
    first_round = shlex.quote(str(summary.round_folders[0]))
    lines = [
        f"{summary.root}: {counted(summary.tensor_count, 'tensor')} of "
        f"{counted(summary.op_count, 'op')}, {size_text(summary.size_bytes)}.",
        f"Next: msprobe compare -m atb -tp {first_round} -gp GOLDEN_ROUND -o compared",
    ]
    answer.give(vars(summary), map(printable, lines))


def _export_profile(
    answer: Answer, store: "RunFolder", format: str, only: list[str], out: Path | None, force: bool
) -> None:
    from opscope.api.profile_exports import check_file, export_markdown, export_perfetto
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
