"""The standard JSON parser, with our limits and with errors that name the cause."""

import json
import re
from pathlib import Path
from typing import Any

from opscope.errors import InputError
from opscope.inputs.limits import MAX_NESTING, TOO_DEEP
from opscope.inputs.words import shown

_SPACE = re.compile(r"\s*")
# What the parser stopped at, and what that means.
_CAUSES = {
    r"//|/\*|#": "JSON has no comments; remove this one",
    r"['\u2018\u2019\u201c\u201d]": 'JSON needs straight double quotes; write "',
    r"(True|False|None|TRUE|FALSE|NULL)\b": "JSON spells these true, false and null",
    r"[\uff0c\uff1a]": "this is full-width punctuation; type , and : in ASCII",
    r"[^\S \t\n]": "this is a no-break or other special space; type an ordinary one",
    r"[\t\n]": "text runs into a tab or a line end; close its quote, or write \\t or \\n",
    r"\\|u[0-9a-fA-F]{0,3}[^0-9a-fA-F]": "a backslash begins an escape; write it twice, as \\\\",
    r"_[0-9]": 'a number cannot hold "_"; put it in double quotes',
}


def skip_space(text: str, offset: int) -> int:
    found = _SPACE.match(text, offset)
    return found.end() if found else offset


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def decode_at(file: Path, text: str, start: int, decoder: json.JSONDecoder) -> tuple[Any, int]:
    """Return the value that begins at `start`, and where it ends."""
    try:
        value, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise syntax_error(file, text, error.pos, error.msg) from None
    except RecursionError:
        problem = TOO_DEEP
    except InputError as error:  # from the decoder's hook, which knows no place
        problem = str(error)
    except ValueError:
        problem = "a number has thousands of digits; put it in double quotes"
    else:
        openings = text.count("[", start, end) + text.count("{", start, end)
        if openings <= MAX_NESTING or not _is_too_deep(value):
            return value, end
        problem = TOO_DEEP
    raise InputError(f"{file}:{line_at(text, start)}: {problem}")


def syntax_error(file: Path, text: str, offset: int, complaint: str) -> InputError:
    before, rest = text[:offset].rstrip(), text[offset:]
    if not rest.strip() or complaint.startswith("Unterminated"):
        return InputError(
            f"{file}:{line_at(text, len(text.rstrip()))}: the file ends in the middle of the JSON; "
            "add the rest, with its closing quotes and brackets"
        )
    if before.endswith(",") and rest[0] in "]}":
        offset = len(before) - 1
    if re.match(r",\s*[\]}]", text[offset:]):
        cause = "JSON allows no comma after the last item; remove it"
    elif known := [cause for start, cause in _CAUSES.items() if re.match(start, rest)]:
        cause = known[0]
    elif "delimiter" in complaint:
        cause = f"""a "{":" if ":" in complaint else ","}" is missing; add it, or close a bracket"""
    elif complaint == "Extra data":
        cause = "more follows the end of the JSON; remove it"
    else:
        cause = "this is not JSON; put keys and text in double quotes"
    found = text[offset:].partition("\n")[0].strip() or before.rpartition("\n")[2].strip()
    return InputError(f"{file}:{line_at(text, offset)}: at {shown(found)}: {cause}")


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
