"""From a path to text, whichever editor or system saved it."""

import codecs
import re
import stat
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.limits import MAX_DATA_BYTES
from opscope.inputs.words import tidy
from opscope.messages import size_text

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch its content with git lfs pull",
}
_SNIFFED_BYTES = 4096


def read_text(file: Path, max_bytes: int = MAX_DATA_BYTES) -> str:
    """Return the text with every line ending in a line feed, and no byte-order mark."""
    content = read_bytes(file, max_bytes)
    for signature, what in _SIGNATURES.items():
        if content.startswith(signature):
            raise InputError(f"{file}: this is {what}")
    text = _decode(file, content)
    # Files that were joined with `cat` have a mark at the start of each part.
    return _line_feeds(text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def read_lines(file: Path) -> list[str]:
    """Return the lines that are not blank, stripped."""
    # Not splitlines(), which also breaks a sentence at a form feed or U+2028.
    return [line for line in map(tidy, read_text(file).split("\n")) if line]


def read_bytes(file: Path, max_bytes: int) -> bytes:
    try:
        # Look before opening: opening a pipe blocks until something writes to it.
        status = file.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{file}: this is a folder; give a file")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{file}: this is a pipe or a device; save its content to a file")
        if status.st_size > max_bytes:
            raise InputError(
                f"{file}: {size_text(status.st_size)} is over the limit of "
                f"{size_text(max_bytes)}; give a smaller file"
            )
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{file}: no such file; check the path") from None
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}); check the path and its permissions"
        ) from None


def without_fence(text: str) -> str:
    """Blank out the Markdown code fence of a pasted file. Every line keeps its number."""
    opening = re.match(r"(\s*)```[\w-]* *(?=\n)", text)
    if not opening or not text.rstrip().endswith("\n```"):
        return text
    return opening[1] + text[opening.end() :].rstrip().removesuffix("```")


def _decode(file: Path, content: bytes) -> str:
    encoding = _encoding(content[:_SNIFFED_BYTES])
    binary = InputError(f"{file}: this is binary data, not text; give a text file")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and b"\0" in content:
            raise binary from None
        # Latin-1, GBK and the like cannot be told apart, and a wrong guess garbles the text.
        line = _line_feeds(content[: error.start].decode(encoding)).count("\n") + 1
        raise InputError(
            f"{file}:{line}: byte 0x{content[error.start]:02x} is not {encoding.upper()}; "
            "save the file as UTF-8"
        ) from None
    if "\0" in text:
        if re.search(r"[\x01-\x08]|^\0", text[:_SNIFFED_BYTES]):
            raise binary
        line = _line_feeds(text.partition("\0")[0]).count("\n") + 1
        raise InputError(f"{file}:{line}: text cannot hold a NUL character; remove it")
    return text


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character, spaces and
    # line ends included, so this finds it in other scripts too.
    for encoding in ("utf-16-le", "utf-16-be"):
        units = [head[start : start + 2] for start in range(0, len(head) - 1, 2)]
        ascii_units = {chr(code).encode(encoding) for code in (9, 10, 13, *range(32, 127))}
        found = sum(unit in ascii_units for unit in units)
        if found >= 2 and found * 10 >= len(units) and found * 2 > head.count(0):
            return encoding
    return "utf-8"


def _line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
