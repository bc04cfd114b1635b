"""The `opscope` command."""

import json
import sys
from typing import Annotated

import typer
from typer.core import TyperCommand

from opscope.api.running.attach import SHELL_FOLDER, detach_inherited
from opscope.cli.lazy import LazyGroup
from opscope.cli.target import TargetCommand
from opscope.messages import say, shell_line


class _Commands(LazyGroup):
    package = "opscope.cli"
    classes = dict.fromkeys(("inspect", "dump", "profile", "run"), TargetCommand) | dict.fromkeys(
        ("diff", "tune", "bench", "show", "report", "export", "scripts", "comm"), TyperCommand
    )


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def opscope(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """See what every op of a PyTorch model computed, cost, can bear in precision, and sends."""
    if version:
        from opscope.version import VERSION

        print(f"opscope {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(f"{context.get_help()}\n\nTo dump every Python process of a shell, and to stop:")
        for script in ("load.sh", "unload.sh"):
            print(f"  source {shell_line(str(SHELL_FOLDER / script))}")


def main() -> None:
    detach_inherited()
    try:
        sys.exit(app(prog_name="opscope", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        # typer does not export the class of its usage errors.
        format_message = getattr(error, "format_message", None)
        if format_message is None:
            raise
        message = f"{format_message().rstrip('.')}; see --help"
        say(message)
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(2)
