"""The error that users see, and the pieces that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user gave cannot be used. The message has the place, value and fix."""


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice most like `word`, ignoring case, or None if there are no choices."""
    by_folded = {choice.casefold(): choice for choice in choices}
    found = get_close_matches(word.casefold(), by_folded, n=1, cutoff=0)
    return by_folded[found[0]] if found else None
