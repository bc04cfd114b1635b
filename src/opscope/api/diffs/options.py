"""The options that `diff`, `compare` and the command share, checked before any work is done."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.words import tidy
from opscope.ops.selector import Selector, parse_selectors
from opscope.values.diff.precision import Declared
from opscope.values.diff.search import Request

Names = Mapping[str, str] | str | os.PathLike[str] | None
Precisions = str | Mapping[str, str] | None
Selectors = str | Iterable[str] | None


def request_of(names: Names, precision: Precisions, only: Selectors, ignore: Selectors) -> Request:
    return Request(
        names=read_names(Path(names)) if isinstance(names, str | os.PathLike) else _mapping(names),
        declared=Declared(precision),
        only=_selectors("only", only),
        ignore=_selectors("ignore", ignore),
    )


def read_names(file: Path) -> dict[str, str]:
    from opscope.inputs.document import read_document
    from opscope.inputs.validation import value_at

    document = read_document(file)
    if not isinstance(document.value, dict):
        raise InputError(
            f"{document.place()}: not a name map; write pairs, as "
            '{"name in the reference": "name in the candidate"}'
        )
    return {tidy(key): value_at(document, (key,), str) for key in document.value}


def _mapping(names: object) -> Mapping[str, str]:
    if names is None or isinstance(names, Mapping):
        return names or {}
    raise InputError(
        f"names: a {type(names).__name__} is no name map; give a dict, or a file's path"
    )


def _selectors(option: str, given: Selectors) -> tuple[Selector, ...]:
    if given is None:
        return ()
    if not isinstance(given, Iterable):
        raise InputError(f'{option}: {given!r} is not the name of an op; give text, as "layers.3"')
    selectors = parse_selectors(given)
    for selector in selectors:
        if selector.device is not None:
            raise InputError(f'{option}: "{selector.text}" names a device; in a diff, use @rank=N')
    return selectors
