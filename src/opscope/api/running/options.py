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
    kind: Literal["dump", "inspect", "profile", "rules", "harm", "workload"] = "dump"
    # None where the user gave none.
    task: Task | None = None
    depth: Depth | None = None
    only: tuple[str, ...] = ()
    backward: bool = False
    until_nan: bool = False
    ignore: tuple[str, ...] = ()
    config: str | None = None
    format: Format = "opscope"
    # Where ATB's tree goes, if not in the run folder.
    atb_folder: str | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    root: str | None = None
    # These three are for profiles. `rounds` counts the measured calls of a --model.
    threads: int | None = None
    warm_up: int | None = None
    rounds: int | None = None
    # These are for rules.
    rules: str | None = None
    recipe: str | None = None
    features: tuple[str, ...] = ()
    first_step: int = 0
    per_rank: bool = False
    explain: bool = False
    # These two are for the harm of a recipe.
    at_step: int = 0
    keep: int | None = None
    # For an inspection: each flag of `opscope comm` with its value.
    layout: tuple[tuple[str, Any], ...] = ()
    # Set for the processes that `opscope dump` starts.
    is_supervised: bool = False

    def __post_init__(self) -> None:
        _check_choice("task", self.task, Task)
        _check_choice("depth", self.depth, Depth)
        _check_choice("format", self.format, Format)
        if isinstance(self.max_bytes, bool) or not isinstance(self.max_bytes, int | float):
            raise InputError(f"max_bytes: {self.max_bytes!r} is not a size; give a number of bytes")
        if not self.max_bytes > 0:
            raise InputError(f"max_bytes: {self.max_bytes} leaves no room; give a positive size")
        _check_count("threads", self.threads, least=1)
        _check_count("warm_up", self.warm_up, least=0)
        _check_count("rounds", self.rounds, least=1)
        _check_count("at_step", self.at_step, least=0)
        _check_count("keep", self.keep, least=0)
        _check_count("first_step", self.first_step, least=0)
        if self.until_nan:
            self._refuse_beside_until_nan()
        elif self.ignore:
            raise InputError("--ignore is for --until-nan; a dump chooses its ops with --only")
        self.settings()

    def _refuse_beside_until_nan(self) -> None:
        for selector in parse_selectors(self.ignore):
            if selector.id or selector.device:
                raise InputError(f'--ignore "{selector.text}": give a name or a pattern instead')
        names = ("task", "depth", "only", "backward", "config")
        given = [name for name in names if getattr(self, name)]
        given += ["format"] if self.format != "opscope" else []
        if given:
            raise InputError(
                f"--{given[0]} cannot be used with --until-nan, which checks every kernel, forward "
                "and backward, and stores only the op at fault; leave out one of the two"
            )

    def settings(self) -> Settings:
        """Return the settings that hold where no config decides."""
        selectors = parse_selectors(self.only)
        return Settings(
            task=self.task or Settings.task,
            depth=self.depth or Settings.depth,
            selectors=selectors,
            backward=self.backward or any(selector.needs_backward for selector in selectors),
        )

    def overruled(self) -> str | None:
        """Name the options that were given although a config decides."""
        names = [name for name in ("task", "depth", "only", "backward") if getattr(self, name)]
        if self.config is None or not names:
            return None
        return (
            f"{self.config} decides what is dumped, so the given {' and '.join(names)} "
            "will not apply; put it in the file instead"
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Options":
        fields = json.loads(text)
        return cls(**fields | {k: tuple(v) for k, v in fields.items() if isinstance(v, list)})


def parse_size(text: str | None) -> int:
    if text is None:
        return DEFAULT_MAX_BYTES
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    scale = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    if not found or float(found[1]) * scale < 1:
        raise InputError(f'--max-size: "{text}" is not a size; write it as 500MB or 1.5GB')
    return int(float(found[1]) * scale)


def _check_count(name: str, value: object, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise InputError(f"{name}: {value!r} cannot be used; give a whole number from {least} up")


def _check_choice(name: str, value: object, choices: Any) -> None:
    names = get_args(choices)
    if value is not None and value not in names:
        raise InputError(
            f'{name}: "{value}" is not one of {", ".join(names)}; '
            f'closest is "{closest(str(value), names)}"'
        )
