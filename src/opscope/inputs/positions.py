"""Where each value of a JSON or YAML file is, and how it is written there."""

from pathlib import Path
from typing import NamedTuple

from opscope.errors import InputError
from opscope.inputs.words import shown

# The keys and list indexes that lead from the top of a document to one value.
Keys = tuple[str | int, ...]


class Position(NamedTuple):
    line: int  # of the value's key, if it has one
    written: str = ""  # a bare value's own spelling: 1.10, which as a number is 1.1


def given_twice(file: Path, key: str, line: int, first_line: int) -> InputError:
    return InputError(
        f"{file}:{line}: {shown(key)} is given twice, first on line {first_line}; keep one"
    )
