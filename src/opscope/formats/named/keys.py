"""What a key says of its tensor. docs/foreign.md has the rule."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote

from opscope.formats.foreign import lineage
from opscope.ops.identity import PHASES, ROOT_NAME, OpId

_NUMBER = "([0-9]{1,9})(?![0-9])"
_QUALIFIER = re.compile(rf"#{_NUMBER}|@({'|'.join(PHASES)})|@round={_NUMBER}|@rank={_NUMBER}")
_SUFFIX = re.compile(rf"(.*)([.:/_])(input|output)s?(?:[.:/_]?{_NUMBER}|\[{_NUMBER}\])?")
_PRINTED = re.compile(
    r"((?:[\w.\-]|%[0-9A-F]{2})+)"
    r"(?:/((?:aten|prims|_?c10d\w*|atb|Torch|Tensor|Functional)\.[\w.]+))?"
)


class Slot(NamedTuple):
    op: OpId
    role: str
    position: int


class _Key(NamedTuple):
    text: str  # without its qualifiers
    whole: Slot  # if nothing in it is a suffix
    split: Slot | None
    separator: str


def slots_of(keys: Collection[str], names: Collection[str]) -> dict[str, Slot]:
    """`names` are known to be whole names, such as the other run's paths."""
    parsed = {key: _parse(key) for key in keys}
    splits = [(key.separator, key.split) for key in parsed.values() if key.split]
    # In BERT, "layer.0.output" is a module. Other keys may show that.
    modules = {p for key in parsed.values() for p in lineage((key.split or key.whole).op.path)[:-1]}
    modules |= {slot.op.path for _, slot in splits}
    taken = {key.whole for key in parsed.values() if not key.split}
    # And in llama.cpp, "attn_output" is a name.
    inputs = {slot.op.path for mark, slot in splits if mark == "_" and slot.role == "input"}
    uses_underscores = any(
        slot.op.path in names
        or re.search(r"\.[0-9]+$", slot.op.path)
        or (slot.role == "output" and slot.op.path in inputs)
        for mark, slot in splits
        if mark == "_"
    )

    def choose(key: _Key) -> Slot:
        if key.split is None or key.text in names:
            return key.whole
        if key.separator == "_" and not uses_underscores:
            return key.whole
        if key.separator in "._" and (key.text in modules or key.split in taken):
            return key.whole
        return key.split

    return {text: choose(key) for text, key in parsed.items()}


def _parse(key: str) -> _Key:
    call, phase, round, rank = (
        next(filter(None, given), "")
        for given in zip(*_QUALIFIER.findall(key), [""] * 4, strict=True)
    )
    text = _QUALIFIER.sub("", key)
    if "#" in text or "@" in text:
        return _Key(key, Slot(OpId(key), "output", 0), None, "")

    def slot(name: str, role: str, index: int) -> Slot:
        numbers = (int(number or 0) for number in (round, call, rank))
        return Slot(OpId(*_place(name), phase or "forward", *numbers), role, index)  # type: ignore[arg-type]

    whole = slot(text, "output", 0)
    suffix = _SUFFIX.fullmatch(text)
    # ONNX's "/encoder/Add_output_0" is the name of a value, not of an op.
    if not suffix or text.startswith("/") or (suffix[2] == "_" and not suffix[1]):
        return _Key(text, whole, None, "")
    return _Key(
        text, whole, slot(suffix[1], suffix[3], int(suffix[4] or suffix[5] or 0)), suffix[2]
    )


def _place(name: str) -> tuple[str, str | None]:
    printed = _PRINTED.fullmatch(name)
    if not printed:
        return name, None
    return "" if printed[1] == ROOT_NAME else unquote(printed[1]), printed[2]
