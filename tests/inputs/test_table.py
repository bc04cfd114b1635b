import contextlib
import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.errors import InputError
from opscope.inputs.table import read_table

SEEDED = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text, name="t.csv", expected=("text", "label")):
    Path(name).write_bytes(text.encode())
    return read_table(Path(name), expected)


def cells(found):
    return {column: found.texts(column) for column in found.columns}


def refusal(action, *arguments):
    with pytest.raises(InputError) as caught:
        action(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("expected", [("text",), ("absent",), ()])
@pytest.mark.parametrize(
    "text",
    [
        'text,score\n"good, really",0.5\nbad,2\n',
        "\ufefftext;score\r\ngood, really;0,5\r\nbad;2",
        "text\tscore\ngood, really\t0.5\n\n  \nbad\t2\n\t\n",
        "text|score\ngood, really|0.5\nbad|2\n",
        ' Text , SCORE \n "good, really" , "0.5" \n bad , 2\n',
        'text,score,,\n"good, really",0.5,,\nbad,2,,\n,,,\n',
        'Reviews of 2024\n\ntext,score\n"good, really",0.5\nbad,2\n',
        'Reviews,\n,\ntext,score\n"good, really",0.5\nbad,2\n',
        "sep=^\ntext^score\ngood, really^0.5\nbad^2\n",
        '```csv\ntext,score\n"good, really",0.5\nbad,2\n```\n',
        'text,score\n"good, really",0.5\ntext,score\nbad,2\n',
        '{"text": "good, really", "score": 0.5}\n\n{"Score": "2", " text": " bad"}\n',
        '[\n {"text": "good, really", "score": "0,5"},\n {"text": "bad", "score": 2}\n]',
    ],
)
def test_every_form_gives_the_same_table(text, expected):
    found = table(text, expected=expected)
    assert (len(found), len(found.columns)) == (2, 2)
    assert found.texts("text") == ["good, really", "bad"]
    assert found.numbers("score") == [0.5, 2]


@pytest.mark.parametrize(
    "top", ["Text\n", "Text, labels and more\n", "Made,2024\nBy,me\n", "Input,Output\n"]
)
def test_expected_names_find_the_header(top):
    assert cells(table(f"{top}text,stars\na,1\nb,2\n")) == {"text": ["a", "b"], "stars": ["1", "2"]}


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("t.tsv", 'text\tlabel\n"open\t1\nmiddle\t0\n', ['"open', "middle"]),
        ("t.tsv", 'text\tlabel\n"open\t1\nmid\t0\nclose"\t1\n', ['"open', "mid", 'close"']),
        ("t.tsv", 'text\tlabel\n" a " b\t1\n"c"\t0\n', ['" a " b', '"c"']),
        ("t.tsv", 'text\tlabel\n"two\nlines"\t1\n"a ""b"""\t0\n', ["two\nlines", 'a "b"']),
        ("t.csv", 'text,label\n"Jaws" bites,1\na 5" disk,0\n', ['"Jaws" bites', 'a 5" disk']),
        ("t.csv", 'text,label\n"a ""b"" , c" ,1\n', ['a "b" , c']),
        ("t.csv", "text\nwell, yes\nno, never\n", ["well, yes", "no, never"]),
        ("t.csv", 'text\n"well, yes"\nno\n', ["well, yes", "no"]),
        ("t.csv", "My list\n\ntext\nwell, text\nno, never\n", ["well, text", "no, never"]),
    ],
)
def test_quotes_and_commas_in_sentences(name, text, texts):
    assert table(text, name).texts("text") == texts


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Well, yes.\nNo, never.\n", {"column 1": ["Well, yes.", "No, never."]}),
        ("one line\nand, then\na, b, c\n", {"column 1": ["one line", "and, then", "a, b, c"]}),
        ("review\nwell, yes\nno way\n", {"review": ["well, yes", "no way"]}),
        ("a, b\t1\nc, d\t0\n", {"column 1": ["a, b", "c, d"], "column 2": ["1", "0"]}),
        ("a,pos\nb,pos\n", {"column 1": ["a", "b"], "column 2": ["pos", "pos"]}),
        ('review,n\n"a\nb\nc\nd",1\n', {"review": ["a\nb\nc\nd"], "n": ["1"]}),
        (",review\n0,a\n1,b\n", {"column 1": ["0", "1"], "review": ["a", "b"]}),
    ],
)
def test_header_or_data_without_an_expected_name(text, columns):
    assert cells(table(text)) == columns


def test_a_real_data_set(shared_data):
    found = read_table(shared_data / "text" / "sst2-dev.tsv", ["sentence"])
    assert (found.columns, len(found)) == (["sentence", "label"], 872)
    assert sum(found.numbers("label")) == 444


def test_places_count_lines_not_rows():
    found = table('Title\n\ntext,label\n"a\nb",1\n\nc,0\n')
    assert [found.place(0), found.place(1)] == ["t.csv:4", "t.csv:7"]
    found = table('[\n{"text":\n"a"},\n\n{"text": "b"}]', "t.json")
    assert [found.place(0), found.place(1)] == ["t.json:2", "t.json:5"]


def test_find():
    found = table("Input IDs,id,_id,label\n1,2,3,4\n")
    assert found.find("absent", "input_ids", "label") == "Input IDs"
    assert found.find("_id") == "_id"
    assert found.find("absent") is None
    assert refusal(found.find, "ID") == 't.csv: "ID" could be the column "id" or "_id"; rename one'
    assert refusal(found.texts, "lable") == 't.csv: "lable" is no column; closest is "label"'


def test_json_values_keep_their_types():
    found = table('{"ids": [1, 2], "a": true, "A": 1}\n{"ids": [3]}\n', "t.jsonl")
    assert found.values("ids") == [[1, 2], [3]]
    assert (found.texts("a"), found.values("A")) == (["true", ""], [1, None])
    assert refusal(found.texts, "ids") == 't.jsonl:1: "ids" is [1, 2]; write text'


def test_parquet():
    pq.write_table(pa.table({"Text": ["a ", None], "ids": [[1], [2, 3]], "n": [1, 2]}), "t.PARQUET")
    found = read_table(Path("t.PARQUET"))
    assert found.texts("text") == ["a", ""]
    assert found.values("ids") == [[1], [2, 3]]
    assert found.numbers("n") == [1, 2]
    assert found.place(1) == "t.PARQUET:row 2"
    assert refusal(table, "text\nnot parquet\n", "t.parquet") == (
        "t.parquet: cannot be read as Parquet (Parquet magic bytes not found in footer); "
        "copy or export it again"
    )


@pytest.mark.parametrize(
    ("rows", "numbers"),
    [
        ("1,234;a\n0,5;b", [1.234, 0.5]),
        ("1,234;a\n0.5;b", [1234, 0.5]),
        ("1.234;a\n0,5;b", [1234, 0.5]),
        ("1.234;a\n2;b", [1.234, 2]),
        ("1,234;0,5\n2;1", [1.234, 2]),
    ],
)
def test_other_cells_settle_the_decimal_mark(rows, numbers):
    assert table(f"label;other\n{rows}").numbers("label") == numbers


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2;a\n1,234;b", '3: "label" is "1,234", which is ambiguous; write 1234 or 1.2340'),
        ("2;0,5\n1.234;1", '3: "label" is "1.234", which is ambiguous; write 1234 or 1.2340'),
        ("0.5;a\n0,5;b", '3: "label" is "0,5", but t.csv:2 has "0.5"; use one decimal mark'),
        ("#N/A;a", '2: "label" is "#N/A"; write a number'),
        (";a", '2: "label" is empty; write a number'),
    ],
)
def test_numbers_that_are_refused(rows, message):
    assert refusal(table(f"label;other\n{rows}").numbers, "label") == f"t.csv:{message}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "t.csv: the file is empty; add rows to it"),
        ("text,label\n", "t.csv: the table has no rows of data; add some"),
        (
            "review,stars\na,b,1\nc,d,e,2\nf,g,h,i,3\n",
            't.csv:2: "a,b,1" has 3 cells, but the table has 2 columns; '
            'put double quotes around a cell that holds ","',
        ),
        ("text,text\na,b\n", 't.csv: two columns are named "text"; rename one'),
        (
            "text,label\na,1\nb,c,0\n",
            't.csv:3: "b,c,0" has 3 cells, but the table has 2 columns; '
            'put double quotes around a cell that holds ","',
        ),
        (
            "text,label\na,1\nb\n",
            't.csv:3: "b" has 1 cell, but the table has 2 columns; '
            "add the missing cells, or remove the row",
        ),
        (
            'text,label\na,1\n"b, c,0\nd,1\n',
            "t.csv:3: a quote opens a cell but does not close at its end; "
            'put the whole cell in quotes, and write each quote inside it as ""',
        ),
        (
            "text,label\na,1\nb,1\nTotal,2\n",
            't.csv:4: "Total" looks like a row of totals; remove it or, if it is data, move it up',
        ),
        (
            "cat\ndog\n",
            't.csv:1: "cat" could be the header or a row of data; '
            'begin the file with a header that names a column "text"',
        ),
        (
            "hello, world\ngood, bad\n",
            't.csv:1: "hello, world" could be the header or a row of data; '
            'begin the file with a header that names a column "text"',
        ),
        (
            "cat\ndog\ntext\nbird\n",
            't.csv:3: "text" could be the header or a row of data; '
            "put the header on the first line, or a blank line above it",
        ),
        ('{"a": 1}\n{"a": 1, "a": 2}', 't.csv:2: "a" is given twice; keep one'),
        (
            '{"a": 1}\n"b"',
            't.csv:2: "b" is not a row; write each row as an object, such as {"text": "..."}',
        ),
        (
            '[{"a": 1},\n{"a": 2}',
            "t.csv:2: the file ends in the middle of the JSON; "
            "add the rest, with its closing quotes and brackets",
        ),
    ],
)
def test_tables_that_are_refused(text, message):
    assert refusal(table, text) == message


def test_limits():
    too_long = "more than 5,000,000 rows, which is the limit; give a part of it"
    assert refusal(table, "text\n" + "a\n" * 5_000_001) == f"t.csv: {too_long}"
    pq.write_table(pa.table({"text": pa.nulls(5_000_001)}), "t.parquet")
    assert refusal(read_table, Path("t.parquet")) == f"t.parquet: {too_long}"
    assert refusal(table, f'text,label\n"{"a," * 70_000}",1\n') == (
        "t.csv:2: a cell runs past the limit of 131,072 characters; "
        "close its quote, or save the table as JSON Lines"
    )
    assert refusal(table, "text" + "," * 10_000) == (
        "t.csv:1: 10,001 columns are over the limit of 10,000; keep those that you need"
    )
    for depth in (64, 100_000):
        assert refusal(table, '{"a": 1}\n{"a": ' + "[" * depth + "]" * depth + "}") == (
            "t.csv:2: nested more than 64 levels deep, which is the limit; flatten it"
        )


def test_what_the_standard_writers_save_reads_back():
    sentences = st.text("ab é,;|\t\n\"'", min_size=1).map(str.strip).filter(bool)
    # In a TSV, such a cell cannot be told from two rows with a stray quote each.
    sentences = sentences.filter(lambda text: not {"\t", "\n"} <= set(text))
    rows = st.lists(st.tuples(sentences, st.integers(-99, 99)), min_size=1, max_size=5)
    quoting = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])

    @SEEDED
    @given(rows, st.sampled_from(",;|\t"), quoting, st.sampled_from(["", "A title\n\n"]))
    def check(rows, separator, quoting, title):
        written = io.StringIO()
        csv.writer(written, delimiter=separator, quoting=quoting).writerows(
            [("text", "label"), *rows]
        )
        records = [{"text": text, "label": label} for text, label in rows]
        as_lines = "\n".join(map(json.dumps, records))
        for text in (title + written.getvalue(), as_lines, json.dumps(records, indent=1)):
            found = table(text)
            assert list(zip(found.texts("text"), found.numbers("label"), strict=True)) == rows

    check()


def test_any_text_gives_a_table_or_a_message():
    pieces = ["text", "a b", "1", "1,5", "sep=", '{"a":', *' ,;\t\n\n"[]}']

    @settings(SEEDED, max_examples=200)
    @given(st.lists(st.sampled_from(pieces), max_size=25), st.sampled_from([(), ("text",)]))
    def check(parts, expected):
        with contextlib.suppress(InputError):
            found = table("".join(parts), expected=expected)
            assert all(len(texts) == len(found) for texts in cells(found).values())
            found.numbers(found.columns[-1])

    check()
