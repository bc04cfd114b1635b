import contextlib
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from opscope.errors import InputError
from opscope.inputs.document import read_document

SEEDED = settings(derandomize=True, deadline=None, database=None)
TOO_DEEP = "nested more than 64 levels deep, which is the limit; flatten it"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def document(name, text):
    Path(name).write_bytes(text.encode())
    return read_document(Path(name))


def refusal(name, text):
    with pytest.raises(InputError) as caught:
        document(name, text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '\ufeff{\r\n"A b": {\r\n"c": [1,\r\n"}:"]},\r\n"d":\r\nnull}'),
        ("a.YML", "```yaml\nA b:\n\xa0\xa0c:\xa0[1,\n    '}:']\nd:\n```\n"),
    ],
)
def test_values_and_their_lines(name, text):
    found = document(name, text)
    assert found.value == {"A b": {"c": [1, "}:"]}, "d": None}
    assert [found.line("A b"), found.line("a_b", "c"), found.line("A b", "c", 1)] == [2, 3, 4]
    assert found.place("d") == f"{name}:5"
    assert found.line("A b", "absent") == 2


def test_yaml_scalars_that_only_look_like_other_types():
    found = document("a.yaml", "id: 2_1\nday: 2024-01-02\nt: 1:30\n7: no\nrate: 1e-3\nn: 010\n")
    assert found.value == {
        "id": "2_1",
        "day": "2024-01-02",
        "t": "1:30",
        "7": "no",
        "rate": 0.001,
        "n": 10,
    }


def test_yaml_aliases_and_merges():
    found = document("a.yaml", "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  <<: [*a, *b]\n  y: 3")
    assert found.value["c"] == {"x": 1, "y": 3, "z": 2}
    assert [found.line("c", key) for key in "xyz"] == [1, 5, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", " the file is empty; write the settings in it"),
        ('{"a": {"b": 1,\n"b": 2}}', '2: "b" is given twice, first on line 1; keep one'),
        ('{"a": 1,\n}', '1: at ",": JSON allows no comma after the last item; remove it'),
        ("// mine\n{}", '1: at "// mine": JSON has no comments; remove this one'),
        ("{'a': 1}", """1: at "'a': 1}": JSON needs straight double quotes; write \""""),
        ('{"a":\nTrue}', '2: at "True}": JSON spells these true, false and null'),
        ('{"a": 2_1}', '1: at "_1}": a number cannot hold "_"; put it in double quotes'),
        ('{"a": all}', '1: at "all}": this is not JSON; put keys and text in double quotes'),
        ("[1\n2]", '2: at "2]": a "," is missing; add it, or close a bracket'),
        ("{}\n{}", '2: at "{}": more follows the end of the JSON; remove it'),
        (
            '{"a": 1,\n"b": "te',
            "2: the file ends in the middle of the JSON; "
            "add the rest, with its closing quotes and brackets",
        ),
        pytest.param("1" * 5000, "1: a number has thousands of digits; put it in double quotes"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_json(text, message):
    assert refusal("a.json", text) == f"a.json:{message}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", " the file holds only comments; write the settings in it"),
        ("a:\n  b: 1\n  b: 2\n", '3: "b" is given twice, first on line 2; keep one'),
        (
            "a:\n\tb: 1\n",
            """2: "b: 1" is not YAML (found character '\\t' that cannot start any token); """
            "indent with spaces, not tabs",
        ),
        (
            "a: 1\nb: *.mlp\n",
            """2: "b: *.mlp" is not YAML (found undefined alias '.mlp'); """
            "put a value that begins with * in quotes",
        ),
        (
            "a: 'open\nb: 1\n",
            """1: "a: 'open" is not YAML (found unexpected end of stream); """
            "close the quote or bracket",
        ),
        (
            "a: !!python/name:len",
            '1: the tag "!!python/name:len" is not read; remove it, or put it in quotes',
        ),
        ("a: !!int x", '1: "x" cannot be read as int; put it in quotes, with no tag'),
        ("[a]: 1", "1: a list or mapping cannot be a key; put it in quotes"),
        ("a: 1\nb: \x1b[0m", "2: YAML cannot hold the character U+001B; remove it"),
    ],
)
def test_broken_yaml(text, message):
    assert refusal("a.yaml", text) == f"a.yaml:{message}"


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_nesting_limit(name):
    assert document(name, "[" * 64 + "]" * 64).value
    assert refusal(name, "[" * 65 + "]" * 65) == f"{name}:1: {TOO_DEEP}"
    assert refusal(name, "[" * 100_000).endswith(TOO_DEEP)


def test_size_limits():
    assert refusal("a.json", str([0] * 100_000)) == (
        "a.json: over the limit of 100,000 values; use fewer"
    )
    assert refusal("a.json", " " * 5_000_000) == (
        "a.json: 5 MB is over the limit of 4 MB; give a smaller file"
    )
    assert refusal("a.yaml", " " * 300_000) == (
        "a.yaml: 300 kB is over the limit of 256 kB; give a smaller file"
    )


@pytest.mark.parametrize("form", ["[{0}, {0}]", "{{<<: [{0}, {0}]}}"])
def test_aliases_cannot_multiply_without_end(form):
    levels = [f"k{n + 1}: &k{n + 1} {form.format(f'*k{n}')}" for n in range(40)]
    assert refusal("a.yaml", "\n".join(["k0: &k0 {a: 1}", *levels])) == (
        "a.yaml: with its aliases expanded, it is over the limit of 100,000 keys and values "
        "or 4 MB; use fewer"
    )


@pytest.mark.parametrize("text", ["&a [*a]", "&a {<<: *a}"])
def test_an_alias_inside_itself(text):
    assert refusal("a.yaml", text) == f"a.yaml:1: {TOO_DEEP}"


def test_what_the_standard_writers_save_reads_back():
    texts = st.text("ab1_é :,#\"'\\[]{}\n", max_size=6)
    keys = texts.map(str.strip)
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
    values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=8)

    @settings(SEEDED, max_examples=50)
    @given(st.dictionaries(keys, values, max_size=4))
    def check(value):
        text = json.dumps(value, indent=1)
        found = document("a.json", text)
        assert found.value == value
        for key in value:
            assert text.split("\n")[found.line(key) - 1].startswith(f" {json.dumps(key)}:")
        written = io.StringIO()
        YAML().dump(value, written)
        assert document("a.yaml", written.getvalue()).value == value

    check()


def test_any_text_gives_a_document_or_a_message():
    pieces = ['"a"', "1", ": ", "- ", "&a ", "*a", "<<", "!!int ", "!!map ", *' ,?|%\n\t"\\[]{}']

    @settings(SEEDED, max_examples=150)
    @given(st.lists(st.sampled_from(pieces), max_size=12))
    def check(parts):
        for name in ("a.json", "a.yaml"):
            with contextlib.suppress(InputError):
                assert document(name, "".join(parts)).line() >= 1

    check()
