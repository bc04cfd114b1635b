"""How to record, in a form that can be handed to another process."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from opscope.errors import InputError, closest
from opscope.ops.selector import Depth, parse_selectors
from opscope.store.budget import DEFAULT_MAX_BYTES
from opscope.values.settings import Settings, Task

Format = Literal["opscope", "atb"]


@dataclass(frozen=True)
class Options:
    kind: Literal["dump", "inspect"] = "dump"
    task: Task = "statistics"
    depth: Depth = "module"
    only: tuple[str, ...] = ()
    backward: bool = False
    config: str | None = None
    format: Format = "opscope"
    # Where ATB's tree goes, if not in the run folder.
    atb_folder: str | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    root: str | None = None

    def __post_init__(self) -> None:
        _check_choice("task", self.task, Task)
        _check_choice("depth", self.depth, Depth)
        _check_choice("format", self.format, Format)
        if isinstance(self.max_bytes, bool) or not isinstance(self.max_bytes, int | float):
            raise InputError(f"max_bytes: {self.max_bytes!r} is not a size; give a number of bytes")
        if not self.max_bytes > 0:
            raise InputError(f"max_bytes: {self.max_bytes} leaves no room; give a positive size")
        self.settings()

    def settings(self) -> Settings:
        """Return the settings that hold where no config decides."""
        selectors = parse_selectors(self.only)
        backward = self.backward or any(s.phase in ("backward", "recompute") for s in selectors)
        return Settings(task=self.task, depth=self.depth, selectors=selectors, backward=backward)

    def overruled(self) -> list[str]:
        """Name the options that were given although a config decides."""
        names = ("task", "depth", "only", "backward") if self.config else ()
        return [name for name in names if getattr(self, name) != getattr(Options, name)]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        fields = json.loads(text)
        return cls(**fields | {"only": tuple(fields["only"])})


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    scale = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    if not found or float(found[1]) * scale < 1:
        raise InputError(f'--max-size: "{text}" is not a size; write it as 500MB or 1.5GB')
    return int(float(found[1]) * scale)


def _check_choice(name: str, value: object, choices: Any) -> None:
    names = get_args(choices)
    if value not in names:
        raise InputError(
            f'{name}: "{value}" is not one of {", ".join(names)}; '
            f'closest is "{closest(str(value), names)}"'
        )
