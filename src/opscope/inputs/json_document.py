"""A JSON file's value, with the line of everything in it."""

import json
import re
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.json_syntax import decode_at, skip_space, syntax_error
from opscope.inputs.limits import MAX_VALUES
from opscope.inputs.positions import Keys, Position, given_twice

_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}\[\]]|[^\s,{}\[\]]+')


def parse_json(file: Path, text: str) -> tuple[object, dict[Keys, Position]]:
    value, end = decode_at(file, text, skip_space(text, 0), json.JSONDecoder())
    if (end := skip_space(text, end)) < len(text):
        raise syntax_error(file, text, end, "Extra data")
    return value, _positions(file, text)


def _positions(file: Path, text: str) -> dict[Keys, Position]:
    """Walk the tokens of JSON that is known to be valid; the json module keeps no positions."""
    positions: dict[Keys, Position] = {}
    keys: list[str | int] = []
    line, counted_to = 1, 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", counted_to, token.start())
        counted_to = token.start()
        if token[0] in ("}", "]"):
            keys.pop()
        elif token[2]:
            keys[-1] = key = json.loads(token[1])
            if first := positions.get(tuple(keys)):
                raise given_twice(file, key, line, first.line)
            positions[tuple(keys)] = Position(line)
        else:
            if keys and isinstance(keys[-1], int):
                keys[-1] += 1
            key_position = positions.get(tuple(keys), Position(line))
            positions[tuple(keys)] = Position(key_position.line, token[0])
            if token[0] in ("{", "["):
                keys.append("" if token[0] == "{" else -1)
        if len(positions) > MAX_VALUES:
            raise InputError(f"{file}: over the limit of {MAX_VALUES:,} values; use fewer")
    return positions
