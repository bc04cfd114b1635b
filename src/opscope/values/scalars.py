"""An op's scalar arguments, as JSON."""

import functools
import json
import marshal
import math
import operator
from typing import Any

from opscope.ops.arguments import SCALAR_TYPES, Keyed
from opscope.ops.unit import Unit

_MAX_ITEMS, _MAX_CHARACTERS = 64, 1000
_MAX_REMEMBERED = 4096


class ScalarEncoder:
    """Remembers its answers: a model repeats the same few arguments in every round."""

    def __init__(self) -> None:
        self._encoded: dict[bytes | str, str] = {}
        self._attributes: dict[Unit, tuple[list[str], list[Any], str]] = {}

    def of_arguments(self, scalars: Keyed) -> str:
        key = _key_of(scalars)
        encoded = self._encoded.get(key)
        if encoded is None:
            if len(self._encoded) > _MAX_REMEMBERED:
                self._encoded = {}
            encoded = self._encoded[key] = _to_json(scalars)
        return encoded

    def of_module(self, unit: Unit, scalars: Keyed) -> str:
        """Join the module's attributes, such as `eps`, and the arguments of this call."""
        state = vars(unit.module())
        names, values, encoded = self._attributes.get(unit) or ([], [], "")
        if not encoded or not all(map(operator.is_, values, map(state.get, names))):
            names = [name for name, value in state.items() if _is_setting(name, value)]
            values = [state[name] for name in names]
            encoded = _to_json(list(zip(names, values, strict=True)))
            self._attributes[unit] = names, values, encoded
        if not scalars:
            return encoded
        return _joined(encoded, self.of_arguments(scalars))


def _key_of(scalars: Keyed) -> bytes | str:
    """Unlike the values, the key is hashable, and tells 1 from 1.0 and True."""
    try:
        return marshal.dumps(scalars, 2)
    except ValueError:  # A dtype, say. This way takes several times as long.
        return repr(scalars)


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _joined(attributes: str, arguments: str) -> str:
    return json.dumps(json.loads(attributes) | json.loads(arguments), separators=(",", ":"))


def _is_setting(name: str, value: Any) -> bool:
    parts = value if isinstance(value, tuple) else (value,)
    return not name.startswith("_") and SCALAR_TYPES.issuperset(map(type, parts))


def _to_json(scalars: Keyed) -> str:
    return json.dumps({key: _plain(value) for key, value in scalars}, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        rest = [f"... {len(value) - _MAX_ITEMS} more"] if len(value) > _MAX_ITEMS else []
        return [*map(_plain, value[:_MAX_ITEMS]), *rest]
    if value is None or isinstance(value, int) or (type(value) is float and math.isfinite(value)):
        return value
    text = str(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
