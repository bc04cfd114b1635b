"""One-line messages on stderr, where they cannot mix with a program's results."""

import contextlib
import shlex
import sys

_GIST_CHARACTERS = 240


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model or file cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shell_line(*words: str) -> str:
    """Write a command that is safe to print, and gives these very words when it is pasted."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    def spelt(character: str) -> str:
        if character.isprintable() and character not in "\\'":
            return character
        # A file's name that is not UTF-8 has such a surrogate for each stray byte.
        errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "replace"
        return "".join(f"\\{byte:03o}" for byte in character.encode(errors=errors))

    return f"$'{''.join(map(spelt, word))}'"


def say(text: str) -> None:
    # A closed or full stderr is no reason to stop the user's model.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"opscope: {printable(text)}\n")
        sys.stderr.flush()


def gist(error: BaseException) -> str:
    """The start of a library's message, on one line."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= _GIST_CHARACTERS else f"{text[:_GIST_CHARACTERS]}..."


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
