"""The flags that describe a job, for every subcommand that takes one.

They follow argparse's habits, as AICB's do, so they are taken out before typer sees the rest.
"""

from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from opscope.comm.flags import SECTIONS, Flags, flag_named, read_flags, switched_on
from opscope.messages import say

_TYPED = "opscope.job_flags"


class JobCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        own = {name: p for p in options for name in (*p.opts, *p.secondary_opts)}
        typed: list[tuple[str, str | None]] = []
        rest: list[str] = []
        words = list(args)
        while words and words[0] != "--":
            word = words.pop(0)
            name, equals, value = word.partition("=")
            if option := own.get(name.replace("_", "-")):
                rest.append(name.replace("_", "-") + equals + value)
                if words and not equals and not getattr(option, "is_flag", False):
                    rest.append(words.pop(0))
            elif name.startswith("--") or name == "-m":
                if not equals and words and takes_value(name, words[0]):
                    equals, value = "=", words.pop(0)
                typed.append((name, value if equals else None))
            elif word.startswith("-m"):
                typed.append(("-m", word[2:]))
            elif word.strip():
                rest.append(word)
        ctx.meta[_TYPED] = typed
        return super().parse_args(ctx, rest + words)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        for title, flags in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(flag.usage, flag.help) for flag in flags])
        formatter.write_paragraph()
        formatter.write_text("A flag may be written with _ or -, and shortened while it is clear.")


def takes_value(name: str, following: str) -> bool:
    """Whether the word after a flag is its value."""
    flag = flag_named(name)
    if flag is not None and flag.is_switch:
        return following.lower() in ("true", "false", "1", "0")
    return not following.startswith("--") and following not in ("-m", "-o", "-h")


def typed_flags(context: typer.Context) -> Flags:
    """Return the job flags that the user typed, checked, by their full names."""
    return read_flags(context.meta[_TYPED])


def unused(flags: Flags, names: Iterable[str], why: str) -> None:
    """Say so if any of these flags was typed."""
    if typed := [f"--{name}" for name in switched_on(flags, names)]:
        say(f"{', '.join(typed)}: no effect, as {why}")
