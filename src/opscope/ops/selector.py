"""The one selector, which every dialect parses into, and its text form (docs/names.md)."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import unquote

from opscope.errors import InputError, closest
from opscope.ops.identity import PHASES, ROOT_NAME, path_name, place_name
from opscope.ops.ranges import Ranges
from opscope.ops.unit import Unit
from opscope.store.launch import local_rank

Depth = Literal["layer", "module", "kernel"]


@dataclass(frozen=True)
class Selector:
    """Matches an op that meets every condition that is set."""

    text: str  # as the user wrote it
    # Where in the model:
    path: str | None = None  # with `kernel`, which is then None for the module itself
    kernel: str | None = None
    pattern: re.Pattern[str] | None = None  # searched for in `path` or `path/kernel`
    name_prefix: str | None = None  # case-folded
    id: str | None = None
    layers: Ranges | None = None
    # Which of the times that it runs:
    calls: Ranges | None = None
    phase: str | None = None
    rounds: Ranges | None = None
    ranks: Ranges | None = None
    device: str | None = None

    @property
    def names_kernel(self) -> bool:
        return self.kernel is not None or (self.pattern is not None and "/" in self.text)

    @property
    def needs_backward(self) -> bool:
        return self.phase in ("backward", "recompute")

    @property
    def ignores_depth(self) -> bool:
        """Say whether it asks for particular ops, rather than for whatever is in a region."""
        return self.names_kernel or (self.path, self.name_prefix, self.id) != (None, None, None)

    def matches_place(self, unit: Unit, kernel: str | None) -> bool:
        """Test all that is known before the op runs, which for a kernel leaves out its id."""
        return (
            (self.path is None or (self.path == unit.path and self.kernel == kernel))
            and (self.pattern is None or bool(self.pattern.search(place_name(unit.path, kernel))))
            and (self.name_prefix is None or _has_prefix(unit, kernel, self.name_prefix))
            and (self.id is None or _may_have_id(unit, kernel, self.id))
            and (self.layers is None or unit.layer_number in self.layers)
        )

    def matches_moment(self, phase: str, round: int, call: int, rank: int) -> bool:
        return (
            (self.calls is None or call in self.calls)
            and (self.phase is None or self.phase == phase)
            and (self.rounds is None or round in self.rounds)
            and (self.ranks is None or rank in self.ranks)
        )


def _has_prefix(unit: Unit, kernel: str | None, prefix: str) -> bool:
    if kernel is None:
        names = [unit.type_name, unit.path.rpartition(".")[2]]
    else:
        names = [kernel, kernel_type_name(kernel)]
    return any(name.casefold().startswith(prefix) for name in names)


def kernel_type_name(kernel: str) -> str:
    """Return a kernel's name in ATB's style: `AddmmKernel` for `aten.addmm`."""
    name = kernel.rpartition(".")[2]
    return f"{name[:1].upper()}{name[1:]}Kernel"


def _may_have_id(unit: Unit, kernel: str | None, id: str) -> bool:
    if kernel is None:
        return unit.id == id
    owner, _, position = id.rpartition("_")
    numbering = unit if owner else list(unit.lineage())[-1]
    return (unit.id or "") == owner and int(position) >= numbering.id_count


def device_matches(wanted: str, device: str) -> bool:
    """Match `cuda:1` by that name, by `cuda` or by `1`."""
    return wanted in (device, device.partition(":")[0], str(device_number(device)))


def device_number(device: str) -> int:
    """Return an accelerator's index; a process on the CPU goes by its local rank."""
    index = device.partition(":")[2]
    return int(index) if index else local_rank()


def parse_selectors(texts: str | Iterable[str]) -> tuple[Selector, ...]:
    """Parse names, each of which may be a comma-separated list."""
    parts = []
    for text in [texts] if isinstance(texts, str) else texts:
        if not isinstance(text, str):
            raise InputError(f'{text!r} is not the name of an op; give text, as "layers.3.mlp"')
        listed = [text] if text.strip().startswith("re:") else text.split(",")
        parts += [part for part in listed if part.strip()] or [ROOT_NAME]
    return tuple(parse_selector(part.strip()) for part in parts)


def parse_selector(text: str) -> Selector:
    place, *conditions = text.split("@")
    place, has_call, call = place.partition("#")
    selector = _parse_place(text, place)
    if has_call:
        selector = replace(selector, calls=_ranges(text, "the call after #", call))
    for condition in conditions:
        selector = _add_condition(selector, condition.strip().lower())
    return selector


def id_selector(text: str, id: str) -> Selector:
    if not re.fullmatch(r"[0-9]{1,9}(_[0-9]{1,9})*", id):
        raise InputError(f'"{id}" is not an op id; write numbers joined by "_", as "2" or "2_1"')
    return Selector(text, id="_".join(str(int(part)) for part in id.split("_")))


def _parse_place(text: str, place: str) -> Selector:
    kind, _, value = place.partition(":")
    match kind if ":" in place else None:
        case "re":
            try:
                return Selector(text, pattern=re.compile(value))
            except (re.error, RecursionError, OverflowError) as error:
                raise InputError(f'"{text}": not a regular expression ({error})') from None
        case "has":
            return Selector(text, pattern=re.compile(re.escape(value)))
        case "in":
            inside = (
                "" if value == ROOT_NAME else f"^{re.escape(path_name(unquote(value)))}([./]|$)"
            )
            return Selector(text, pattern=re.compile(inside))
        case "name":
            return Selector(text, name_prefix=value.casefold())
        case "id":
            return id_selector(text, value)
        case "layer":
            return Selector(text, layers=_ranges(text, "the layer number", value))
        case None:
            return _parse_name(text, place)
    raise InputError(
        f'"{text}": "{kind}:" is no kind of selector; use in:, re:, has:, name:, id: or layer:, '
        'or write ":" in a module\'s name as %3A'
    )


def _parse_name(text: str, name: str) -> Selector:
    if not name and text:  # "@backward": conditions alone
        return Selector(text)
    if re.search(r"[*?\[]", name):
        # Without a kernel part, only a final * runs on into kernels: "*mm" must not match aten.mm.
        scope = "" if "/" in name or name.endswith("*") else "(?=[^/]*$)"
        return Selector(text, pattern=re.compile(f"^{scope}{fnmatch.translate(name)}"))
    path, has_kernel, kernel = name.partition("/")
    if has_kernel and "." not in kernel and not kernel.isupper():  # as ggml's MUL_MAT
        kernel = f"aten.{kernel}"
    path = "" if path == ROOT_NAME else unquote(path)
    return Selector(text, path=path, kernel=kernel or None)


def _add_condition(selector: Selector, condition: str) -> Selector:
    key, _, value = condition.partition("=")
    if condition in PHASES:
        return replace(selector, phase=condition)
    if key == "round":
        return replace(selector, rounds=_ranges(selector.text, "the round", value))
    if key == "rank":
        return replace(selector, ranks=_ranges(selector.text, "the rank", value))
    if key == "device" and value:
        return replace(selector, device=value)
    nearest = closest(key, [*PHASES, "round=N", "rank=N", "device=N"])
    raise InputError(f'"{selector.text}": "@{condition}" is no condition; closest is "@{nearest}"')


def _ranges(text: str, what: str, value: str) -> Ranges:
    ranges = Ranges.parse(value)
    if ranges is None:
        raise InputError(f'"{text}": {what} is "{value}"; write it as 3, 3-5, 3- or 1+4')
    return ranges
