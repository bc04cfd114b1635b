"""A TARGET that is no Python program: what follows `--`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Executable:
    """A command such as `llama-cli -m model.gguf`, the program's name first."""

    words: list[str]
