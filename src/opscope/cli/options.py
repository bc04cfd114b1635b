"""Options that several commands have, so that they read alike in each."""

from typing import Annotated, Any

import typer


def repeated(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable.")


def output(help: str) -> Any:
    return typer.Option(
        "-o", "--output", metavar="PATH", help=f"{help} [default: new, in opscope-runs/]"
    )


Only = Annotated[list[str] | None, repeated("NAME", "Just these ops: a name or a pattern.")]
Limit = Annotated[int | None, typer.Option(metavar="N", min=0, help="Rows to show; 0 for all.")]
Depth = Annotated[
    str | None,
    typer.Option(metavar="LEVEL", help="How far an inspection opens: layer, module or kernel."),
]
MaxSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Each process stops recording here. [default: 20GB]"),
]
By = Annotated[
    str | None,
    typer.Option(metavar="VIEW", help="A profile's view: kind, layer, module, op, thread or node."),
]
WarmUp = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Leave the first N rounds out of the summaries."),
]
