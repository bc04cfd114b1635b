"""How every command answers: text or one JSON object on stdout, and an exit code."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from opscope.errors import InputError
from opscope.messages import printable, say
from opscope.report.plain import plain
from opscope.store.launch import current_launch

Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and all else on stderr.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace what opscope wrote there before.")]


class Answer:
    def __init__(self, as_json: bool) -> None:
        self._json_stream = None
        if as_json:
            # By descriptor, to catch C code and child processes too.
            sys.stdout.flush()
            self._json_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
            os.dup2(2, 1)

    def leave_to_rank_0(self, exit_code: int) -> None:
        """The ranks of a launch share a run, so one of them speaks for all."""
        if current_launch().rank:
            raise typer.Exit(exit_code)

    def give(self, data: dict[str, Any], lines: Iterable[str], exit_code: int = 0) -> None:
        stream = self._json_stream or sys.stdout
        # Whatever a renderer overlooks, no name gets to drive the terminal.
        shown = (printable(part) for line in lines for part in line.split("\n"))
        text = json.dumps(plain(data)) if self._json_stream else "\n".join(shown)
        if text:
            print(text.encode(stream.encoding, "replace").decode(stream.encoding), file=stream)
            stream.flush()
        raise typer.Exit(exit_code)


@contextlib.contextmanager
def answering(as_json: bool) -> Iterator[Answer]:
    answer = Answer(as_json)
    try:
        yield answer
    except InputError as error:
        say(str(error))
        answer.give({"error": str(error)}, [], exit_code=2)
