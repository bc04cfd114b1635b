"""A saved answer, as the types that it was written from."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from opscope.errors import InputError

Saved = TypeVar("Saved")


def parsed(kind: type[Saved], content: object, file: Path, fix: str) -> Saved:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as errors:
        error = errors.errors()[0]
    place = ".".join(map(str, error["loc"])) or "its content"
    raise InputError(f"{file}: it is damaged at {place} ({error['msg']}); {fix}")
