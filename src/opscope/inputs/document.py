"""A JSON or YAML file as plain data that can say where each part of it came from."""

from dataclasses import dataclass
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.json_document import parse_json
from opscope.inputs.limits import MAX_JSON_BYTES, MAX_YAML_BYTES
from opscope.inputs.positions import Keys, Position
from opscope.inputs.text import read_text, without_fence
from opscope.inputs.words import fold


@dataclass(frozen=True)
class Document:
    file: Path
    value: object  # dicts with text keys, lists, text, numbers, booleans and None
    positions: dict[Keys, Position]

    def line(self, *keys: str | int) -> int:
        """Return the line of the value that the keys and list indexes lead to.

        Keys are blind to case and spaces. For one that is absent, this is the line of its parent.
        """
        return self.positions[self.find(*keys)[0]].line

    def place(self, *keys: str | int) -> str:
        return f"{self.file}:{self.line(*keys)}"

    def find(self, *keys: str | int) -> tuple[Keys, object]:
        """Follow the keys as far as they go. Return them as the file has them, and the value."""
        found: Keys = ()
        value = self.value
        for key in keys:
            if isinstance(value, list) and isinstance(key, int) and 0 <= key < len(value):
                value = value[key]
            elif isinstance(value, dict) and isinstance(key, str):
                alike = [key] if key in value else [k for k in value if fold(k) == fold(key)]
                if not alike:
                    break
                key = alike[0]
                value = value[key]
            else:
                break
            found = (*found, key)
        return found, value


def read_document(file: Path, is_yaml: bool = False) -> Document:
    """Read YAML if told to or if the file is named .yaml or .yml, and otherwise JSON."""
    is_yaml = is_yaml or file.suffix.lower() in (".yaml", ".yml")
    text = without_fence(read_text(file, MAX_YAML_BYTES if is_yaml else MAX_JSON_BYTES))
    if not text.strip():
        raise InputError(f"{file}: the file is empty; write the settings in it")
    if not is_yaml:
        return Document(file, *parse_json(file, text))
    from opscope.inputs.yaml_document import parse_yaml  # slow to import

    return Document(file, *parse_yaml(file, text))
