"""Numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5 and 1 234,5."""

import re
import unicodedata

_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)")


def _pattern(mark: str, separators: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?P<group>[{separators}])[0-9]{{3}}(?:(?P=group)[0-9]{{3}})*"
    digits = rf"(?:{grouped}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return re.compile(rf"[+-]?(?:{digits})(?:e[+-]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ", '_"), ",": _pattern(",", ". '_")}


def readings(text: str) -> dict[str, float]:
    """Return the number for each decimal mark under which the text is one.

    `0,5` has one reading, `12` has two that agree, and `1,234` has two that differ.
    """
    # NFKC makes full-width digits and no-break spaces plain, but would also turn 10² into 102.
    if not text.isascii():
        if any(character.isdigit() and not character.isdecimal() for character in text):
            return {}
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = text.strip().lower()
    if _NOT_FINITE.fullmatch(text):
        return dict.fromkeys(_PATTERNS, float(text))
    found = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            plain = text.replace(match["group"], "") if match["group"] else text
            found[mark] = float(plain.replace(mark, "."))
    return found


def is_ambiguous(found: dict[str, float]) -> bool:
    return len(found) == 2 and abs(found["."] - found[","]) > 0  # false for NaN, unlike !=


def both_ways(found: dict[str, float]) -> str:
    """Spell the readings of an ambiguous number so that neither is ambiguous."""
    fraction, whole = sorted(found.values(), key=abs)
    return f"{whole:.0f} or {fraction:.4f}"
