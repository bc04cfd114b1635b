import codecs
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.errors import InputError
from opscope.inputs.text import read_lines, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content: bytes) -> Path:
    Path("a.txt").write_bytes(content)
    return Path("a.txt")


def refusal(file, **options):
    with pytest.raises(InputError) as caught:
        read_text(file, **options)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["plain words\n", "добрый день, мир\n", "一个 测试\n第二行\n"])
def test_utf16_is_found_without_a_mark(text, encoding):
    assert read_text(saved(text.encode(encoding))) == text


def test_lines_are_stripped_and_break_only_at_line_ends():
    content = "\ufeff no\xa0break \r\n\r\n \t\rcafe\u0301\n\ufefftwo\u2028halves\x0cmore".encode()
    assert read_lines(saved(content)) == ["no break", "café", "two\u2028halves\x0cmore"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\r\ncaf\xe9\r\n", "a.txt:2: byte 0xe9 is not UTF-8; save the file as UTF-8"),
        (
            codecs.BOM_UTF16_LE + b"a\0\n\0b",
            "a.txt:2: byte 0x62 is not UTF-16-LE; save the file as UTF-8",
        ),
        (b"one\ntwo\0\n", "a.txt:2: text cannot hold a NUL character; remove it"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "a.txt: this is binary data, not text; give a text file"),
        (bytes(100), "a.txt: this is binary data, not text; give a text file"),
        (b"\x1f\x8b\x08\0", "a.txt: this is compressed with gzip; unpack it first"),
        (
            b"PK\x03\x04",
            "a.txt: this is a zip archive or a spreadsheet; unpack it, or save it as CSV",
        ),
    ],
)
def test_what_is_not_text_is_named(content, message):
    assert refusal(saved(content)) == message


def test_what_is_not_a_file_is_named():
    Path("folder").mkdir()
    os.mkfifo("pipe")
    assert refusal(Path("gone.txt")) == "gone.txt: no such file; check the path"
    assert refusal(Path("folder")) == "folder: this is a folder; give a file"
    assert refusal(Path("pipe")) == "pipe: this is a pipe or a device; save its content to a file"


def test_size_limit():
    assert read_text(saved(b"12345"), max_bytes=5) == "12345"
    os.truncate("a.txt", 3_000_000_000)
    assert refusal(Path("a.txt")) == "a.txt: 3 GB is over the limit of 256 MB; give a smaller file"


def test_any_marked_encoding_and_line_end_gives_the_same_text():
    letters = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.lists(st.text(letters)), st.sampled_from(ENCODINGS), st.sampled_from(["\r\n", "\r"]))
    def check(lines, encoding, line_end):
        content = f"\ufeff{line_end.join(lines)}".encode(encoding)
        assert read_text(saved(content)) == "\n".join(lines)

    check()
