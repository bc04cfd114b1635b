"""A group that imports and builds only the command that is asked for, to start quickly."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup


class LazyGroup(TyperGroup):
    """A command is the function of its name in the module of its name, or that module's `app`."""

    package: ClassVar[str]
    classes: ClassVar[Mapping[str, type[TyperCommand]]]  # in the order of --help

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.classes)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # A mistyped name is compared with all that are there.
        for name in [cmd_name] if cmd_name in self.classes else self.classes:
            if name not in self.commands:
                self.add_command(self._build(name), name)
        return super().get_command(ctx, cmd_name)

    def _build(self, name: str) -> Any:
        module = import_module(f"{self.package}.{name}")
        app = getattr(module, "app", None)
        if app is None:
            app = typer.Typer(add_completion=False, rich_markup_mode=None)
            app.command(cls=self.classes[name])(getattr(module, name))
        command = typer.main.get_command(app)
        # Or the list of commands would cut it off in the middle.
        command.short_help = (command.help or "").partition("\n\n")[0]
        return command
