"""TARGET on the command line: `script.py ARGS`, `-m module ARGS`, `--model ID`, `-- BINARY`."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal, overload

import typer
from typer.core import TyperCommand

from opscope.api.running.executables import Executable
from opscope.api.running.programs import Program
from opscope.cli.options import output
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest

Words = Annotated[
    list[str] | None, typer.Argument(metavar="TARGET", help="What to run.", show_default=False)
]
Out = Annotated[Path | None, output("The run's folder.")]
Root = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Which of a script's models has bare paths: a class or variable."
    ),
]
Model = Annotated[str | None, typer.Option(metavar="ID", help="A Hugging Face name or folder.")]
Data = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The model's input. [default: a built-in sample]"),
]
MaxRows = Annotated[int | None, typer.Option(metavar="N", help="Use the first N rows of --data.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's dtype. [default: float32]")
]
Attention = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's attention, as eager or sdpa.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's device. [default: cpu]")
]
Generate = Annotated[int | None, typer.Option(metavar="N", help="Generate N tokens, greedily.")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code in the model's repository.")
]


class TargetCommand(TyperCommand):
    """Leaves all that follows a script or `-m` to that program."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (param for param in self.params if param.param_type_name == "option")
        with_value = {name for o in options if not getattr(o, "is_flag", False) for name in o.opts}
        position = 0
        while position < len(args) and args[position] != "--":
            word = args[position]
            if starts_program(word):
                return super().parse_args(ctx, [*args[:position], "--", *args[position:]])
            position += 2 if word in with_value else 1
        # The parser drops one `--`, and `parse_target` needs to know that it was there.
        return super().parse_args(ctx, [*args[: position + 1], *args[position:]])


def starts_program(word: str) -> bool:
    return word == "-m" or (not word.startswith("-") and _is_script(word))


def _is_script(word: str) -> bool:
    return word.endswith(".py") or os.path.isfile(word)  # noqa: PTH113  It never raises.


def _is_executable(words: list[str], follows_dashes: bool) -> bool:
    first = words[0]
    if first == "-m" or first.endswith(".py"):
        return False
    try:
        with Path(first).open("rb") as file:
            start = file.read(256)
    except (OSError, ValueError):
        # `python script.py` is a slip, unless `--` says that it is meant.
        is_command = len(words) > 1 and not any(word.endswith(".py") for word in words)
        return follows_dashes or (is_command and shutil.which(first) is not None)
    is_launcher = start.startswith(b"#!") and b"python" not in start.partition(b"\n")[0]
    return b"\0" in start or (follows_dashes and is_launcher)


@overload
def parse_target(
    words: list[str] | None, model: str | None, *, allow_executable: Literal[True], **settings: Any
) -> Program | ModelRequest | Executable: ...


@overload
def parse_target(
    words: list[str] | None, model: str | None, **settings: Any
) -> Program | ModelRequest: ...


def parse_target(
    words: list[str] | None, model: str | None, *, allow_executable: bool = False, **settings: Any
) -> Program | ModelRequest | Executable:
    """`settings` are the other fields of a ModelRequest."""
    follows_dashes = bool(words and words[0] == "--")
    words = (words or [])[follows_dashes:]
    if not words:
        if model is None:
            last = ", --model ID or -- llama-cli ARGS" if allow_executable else " or --model ID"
            raise InputError(f"nothing to run; give script.py, -m MODULE{last}")
        return ModelRequest(model, **settings)
    first, *rest = words
    if model is not None:
        raise InputError(f'both --model and "{first}" were given; give one target')
    is_executable = allow_executable and _is_executable(words, follows_dashes)
    if first != "-m" and not is_executable and not _is_script(first):
        if rest:
            raise InputError(
                f'"{first}" is not a script; give script.py, -m MODULE or one model. '
                "Under torchrun, write: torchrun ... -m opscope dump script.py"
            )
        return ModelRequest(first, **settings)

    for name, value in settings.items():
        if value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} is for --model; a program sets its own")
    if is_executable:
        return Executable(words)
    if first != "-m":
        return Program(first, rest, is_module=False)
    if not rest:
        raise InputError("-m has no value; write -m MODULE")
    return Program(rest[0], rest[1:], is_module=True)


def target_words(target: Program | ModelRequest | Executable) -> list[str]:
    """Spell the target again, for a suggested command."""
    if isinstance(target, Executable):
        return ["--", *target.words]
    if isinstance(target, Program):
        return target.words
    words = ["--model", target.name]
    for name, value in vars(target).items():
        if name != "name" and value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
