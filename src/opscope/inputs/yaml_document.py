"""A YAML file's value as plain data, with the line of everything in it."""

import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from opscope.errors import InputError
from opscope.inputs.limits import MAX_JSON_BYTES, MAX_NESTING, MAX_VALUES, TOO_DEEP
from opscope.inputs.positions import Keys, Position, given_twice
from opscope.inputs.words import shown, tidy
from opscope.messages import size_text

_CORE = "tag:yaml.org,2002:"
_TYPED = ("null", "bool", "int", "float")
_UNTYPED = ("str", "timestamp", "value", "merge", "map", "seq")
# Words in the parser's complaint, and what to do about it.
_FIXES = {
    r"'\t'": "indent with spaces, not tabs",
    "alias": "put a value that begins with * in quotes",
    "another document": "keep one document, with no --- between its parts",
    "escape": "put text with backslashes in single quotes",
    "cannot start any token": "put the value in quotes",
    "end of stream": "close the quote or bracket",
}


class _ShallowScanner(Scanner):
    """Stops at once in a long run of brackets, where looking ahead takes quadratic time."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level > MAX_NESTING + 1:
            raise RecursionError
        super().fetch_more_tokens()


def parse_yaml(file: Path, text: str) -> tuple[object, dict[Keys, Position]]:
    # YAML would take the no-break spaces of a web page for part of a key or value.
    text = re.sub(
        r"^[ \xa0]*(?:-[ \xa0]+)*|:\xa0",
        lambda found: found[0].replace("\xa0", " "),
        text,
        flags=re.MULTILINE,
    )
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _ShallowScanner
    root = _compose(file, text, yaml)
    if root is None:
        raise InputError(f"{file}: the file holds only comments; write the settings in it")
    builder = _Builder(file, yaml)
    return builder.build(root, (), _line(root), depth=0), builder.positions


def _compose(file: Path, text: str, yaml: YAML) -> Node | None:
    """Parse into nodes, in which an alias is still only a reference."""
    yaml.composer.warn_double_anchors = False
    try:
        root: Node | None = yaml.compose(text)
    except RecursionError:
        raise InputError(f"{file}: {TOO_DEEP}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{file}:{line}: YAML cannot hold the character U+{error.character:04X}; remove it"
        ) from None
    except MarkedYAMLError as error:
        complaint = f"{error.context} {error.problem}"
        fixes = (fix for words, fix in _FIXES.items() if words in complaint)
        fix = next(fixes, 'check the indentation and brackets, and quote text that holds ": "')
        opened = error.context_mark if "end of stream" in complaint else None
        index = min((opened or error.problem_mark).line, text.rstrip().count("\n"))
        found = shown(text.split("\n")[index].strip())
        raise InputError(
            f"{file}:{index + 1}: {found} is not YAML ({error.problem}); {fix}"
        ) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        # The parser lets these through for an escape or a %YAML version that is out of range.
        raise InputError(f"{file}: not YAML ({error}); check its escapes and directives") from None
    return root


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


class _Builder:
    """Expands nodes into plain data, counting as it goes, since aliases can multiply."""

    def __init__(self, file: Path, yaml: YAML) -> None:
        self.positions: dict[Keys, Position] = {}
        self._file = file
        self._yaml = yaml
        self._values = 0
        self._characters = 0

    def build(self, node: Node, keys: Keys, line: int, depth: int) -> object:
        self._count(node, depth)
        kind = str(node.tag).removeprefix(_CORE)
        if kind not in _TYPED + _UNTYPED:
            tag = shown(str(node.tag).replace(_CORE, "!!"))
            raise self._error(node, f"the tag {tag} is not read; remove it, or put it in quotes")
        self.positions[keys] = Position(line, node.value if isinstance(node, ScalarNode) else "")
        if isinstance(node, SequenceNode):
            return [
                self.build(item, (*keys, index), _line(item), depth + 1)
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, MappingNode):
            return {
                key: self.build(value, (*keys, key), key_line, depth + 1)
                for key, (key_line, value) in self._entries(node, depth).items()
            }
        return self._scalar(node, kind)

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[int, Node]]:
        """Return a mapping's own entries, on top of those that it merges in with `<<`."""
        own: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        for key_node, value in node.value:
            self._count(key_node, depth)
            if not isinstance(key_node, ScalarNode):
                raise self._error(key_node, "a list or mapping cannot be a key; put it in quotes")
            if key_node.tag == f"{_CORE}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise self._error(key_node, '"<<" merges mappings; write it as <<: *name')
                    self._count(source, depth + 1)
                    merged = self._entries(source, depth + 1) | merged
            elif (key := tidy(key_node.value)) in own:
                raise given_twice(self._file, key, _line(key_node), own[key][0])
            else:
                own[key] = (_line(key_node), value)
        return merged | own

    def _scalar(self, node: Node, kind: str) -> object:
        # The parser reads 2_1 as 21, but it is an op id. A number field still takes 1_000 as text.
        if kind not in _TYPED or "_" in node.value:
            # It also leaves apart the two escapes with which JSON spells an emoji.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        try:
            value = self._yaml.constructor.construct_object(node)
            str(value)  # fails for an integer too long to ever show in a message
        except (YAMLError, ValueError, LookupError):
            problem = f"{shown(node.value)} cannot be read as {kind}; put it in quotes, with no tag"
            raise self._error(node, problem) from None
        return value

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        if isinstance(node, ScalarNode):
            self._characters += len(node.value)
        elif depth >= MAX_NESTING:
            raise self._error(node, TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_JSON_BYTES:
            raise InputError(
                f"{self._file}: with its aliases expanded, it is over the limit of "
                f"{MAX_VALUES:,} keys and values or {size_text(MAX_JSON_BYTES)}; use fewer"
            )

    def _error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self._file}:{_line(node)}: {problem}")
