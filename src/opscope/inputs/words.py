"""Comparing what people type, and quoting it back to them."""

import json
import re
import unicodedata
from collections.abc import Sequence

_SHOWN_CHARACTERS = 60
# Text copied from a web page brings along characters that have no width.
_SPACING = re.compile(r"[\s_\-\u00ad\u200b-\u200f\u2060\ufeff]+")


def tidy(text: str) -> str:
    """Undo what cannot be seen: outer and no-break spaces, and accents stored apart."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def fold(name: str) -> str:
    """Return what `Dump Enable`, `dump-enable` and `dump_enable` have in common."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def broken_character(text: str) -> str | None:
    """Give the fix for half an emoji, which JSON's escapes can spell but no encoding can hold."""
    if text.isascii() or not (half := re.search(r"[\ud800-\udfff]", text)):
        return None
    return f"it has \\u{ord(half[0]):x}, which is half a character; remove that"


def shown(value: object) -> str:
    """Write a value as JSON does, on one short line."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."


def either(choices: Sequence[object]) -> str:
    *others, last = map(shown, choices)
    return f"{', '.join(others)} or {last}" if others else last
