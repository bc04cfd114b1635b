"""`opscope export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli.answer import Force, Json, answering
from opscope.errors import InputError


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or an ATB dump.")],
    format: Annotated[str, typer.Option(help="atb: the tree that msProbe's ATB dump writes.")],
    out: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", help="The folder to write. [default: new, in opscope-runs/]"
        ),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a run in another tool's format."""
    from opscope.api.runs import open_store
    from opscope.formats.atb import export_atb
    from opscope.messages import counted, printable, say, size_text
    from opscope.store.naming import unused_folder

    with answering(as_json) as answer:
        if format.strip().lower() != "atb":
            raise InputError(f'--format: "{format}" is not a format to export to; use atb')
        summary = export_atb(open_store(run), out or unused_folder("atb", run.name), force)
        for note in summary.notes:
            say(note)
        first_round = shlex.quote(str(summary.round_folders[0]))
        lines = [
            f"{summary.root}: {counted(summary.tensor_count, 'tensor')} of "
            f"{counted(summary.op_count, 'op')}, {size_text(summary.size_bytes)}.",
            f"Next: msprobe compare -m atb -tp {first_round} -gp GOLDEN_ROUND -o compared",
        ]
        answer.give(vars(summary), map(printable, lines))
