"""The dump's JSON config: ATB's keys, and a few of our own."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel

from opscope.errors import InputError, closest
from opscope.inputs.document import Document, read_document
from opscope.inputs.validation import validate, wrong_value
from opscope.inputs.words import shown
from opscope.ops.ranges import Ranges
from opscope.ops.selector import Depth, Selector, id_selector, parse_selectors
from opscope.values.settings import Settings, Task

T = TypeVar("T")

DISABLED = Settings(enabled=False)

# Checked because "gpu" or a typing slip would match no device, and dump nothing without a word.
_DEVICE_TYPES = ("cpu", "cuda", "hpu", "meta", "mlu", "mps", "mtia", "musa", "npu", "xla", "xpu")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(?:\.0+)?")


class _Config(BaseModel):
    """Each list may also be a single value, and each of its items a comma-separated list."""

    task: Task = "tensor"
    dump_enable: bool = False
    exec_range: list[str] = ["0,0"]
    ids: list[str] = []
    op_name: list[str] = []
    save_child: bool = False
    device: list[str] = []
    filter_level: Literal[0, 1, 2] = 1
    paths: list[str] = []
    rank: list[str] = []
    backward: bool = False
    depth: Depth | None = None


def read_config(file: Path) -> Settings:
    document = read_document(file)
    config = validate(document, _Config)
    selectors = (
        *_parse_items(document, "ids", config.ids, _ids),
        *_parse_items(document, "op_name", config.op_name, _op_names),
        *_parse_items(document, "paths", config.paths, _paths),
    )
    ranks = _parse_items(document, "rank", config.rank, _ranks)
    usual_depth: Depth = "kernel" if config.save_child else "module" if selectors else "layer"
    return Settings(
        enabled=config.dump_enable,
        task=config.task,
        depth=config.depth or usual_depth,
        selectors=selectors,
        with_children=config.save_child,
        backward=config.backward or any(s.needs_backward for s in selectors),
        executions=_executions(document, config.exec_range),
        ranks=Ranges(tuple((rank, rank) for rank in ranks)) if ranks else None,
        devices=tuple(_parse_items(document, "device", config.device, _devices)),
        filter_level=config.filter_level,
    )


def _parse_items(
    document: Document, key: str, items: list[str], parse: Callable[[str], list[T]]
) -> list[T]:
    parsed = []
    for index, item in enumerate(items):
        try:
            parsed += parse(item)
        except InputError as error:
            raise InputError(f'{document.place(key, index)}: in "{key}", {error}') from None
    return parsed


def _parts(text: str) -> list[str]:
    # NFKC turns the full-width commas and digits of a Chinese keyboard into ASCII.
    parts = re.split("[,;]", unicodedata.normalize("NFKC", text))
    return [part.strip() for part in parts if part.strip()]


def _whole_number(text: str) -> int | None:
    found = _WHOLE_NUMBER.fullmatch(text)
    return int(found[1]) if found else None


def _ids(text: str) -> list[Selector]:
    return [id_selector(part, part) for part in _parts(text)]


def _op_names(text: str) -> list[Selector]:
    return [Selector(part, name_prefix=part.casefold()) for part in _parts(text)]


def _paths(text: str) -> list[Selector]:
    # To the selector an empty name is the root; here it is no filter, as with the other keys.
    return list(parse_selectors(text)) if _parts(text) else []


def _ranks(text: str) -> list[int]:
    ranks = []
    for part in _parts(text):
        if (rank := _whole_number(part)) is None:
            raise InputError(f'{shown(part)} is not a rank; write numbers, as "0,2", or "" for all')
        ranks.append(rank)
    return ranks


def _devices(text: str) -> list[str]:
    return [_device(part) for part in _parts(text)]


def _device(text: str) -> str:
    if (number := _whole_number(text)) is not None:
        return str(number)
    kind, has_index, index = (part.strip() for part in text.lower().partition(":"))
    number = _whole_number(index)
    if kind not in _DEVICE_TYPES or (has_index and number is None):
        nearest = "cuda" if kind == "gpu" else closest(kind[:100], _DEVICE_TYPES)
        raise InputError(
            f'{shown(text)} is not a device; write a number, a name such as "{nearest}" or '
            '"cuda:1", or "" for all'
        )
    # A tensor on cpu:0 reports its device as cpu.
    return kind if number is None or (kind, number) == ("cpu", 0) else f"{kind}:{number}"


def _executions(document: Document, items: list[str]) -> Ranges | None:
    parts = _parts(",".join(items).lower())
    if parts == ["all"]:
        return None
    if parts == ["none"]:
        return Ranges(())
    numbers = [number for part in parts if (number := _whole_number(part)) is not None]
    if not numbers or len(numbers) < len(parts):
        fix = 'write "all", "none", or the first and the last round, as "0,2"'
    elif len(numbers) % 2:
        fix = f'rounds come in pairs of first and last, as "{numbers[-1]},{numbers[-1]}"'
    else:
        spans = tuple(zip(numbers[::2], numbers[1::2], strict=True))
        backwards = [f"{last},{first}" for first, last in spans if last < first]
        if not backwards:
            return Ranges(spans)
        fix = f'write the earlier round first, as "{backwards[0]}"'
    raise wrong_value(document, ("exec_range",), fix)
