from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from opscope.errors import InputError
from opscope.inputs.document import read_document
from opscope.inputs.validation import validate


class Section(BaseModel):
    name: str
    is_on: bool = False
    mode: Literal["fast", "exact"] | None = None
    steps: list[int] = []
    margin: float = Field(default=0, ge=0)


class Rules(BaseModel):
    sections: dict[str, Section]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def section(*lines):
    text = "Sections:\n  First:\n" + "".join(f"    {line}\n" for line in lines)
    Path("r.yaml").write_text(text, encoding="utf-8")
    return validate(read_document(Path("r.yaml")), Rules).sections["First"]


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("Is On: ' TRUE'", "is_on", True),
        ("is-on: yes", "is_on", True),
        ("is_on: 0", "is_on", False),
        ("MODE: ' Fast '", "mode", "fast"),
        ("mode:", "mode", None),
        ("steps: [1, '2', 3.0, 1e3, 1_000, 0x10]", "steps", [1, 2, 3, 1000, 1000, 16]),
        ("steps: '9007199254740993'", "steps", [9007199254740993]),
        ("margin: 0,25", "margin", 0.25),
        ("margin: '1.250'", "margin", 1.25),
    ],
)
def test_plain_meanings_are_accepted(line, field, value):
    assert getattr(section("name: a", line), field) == value


@pytest.mark.parametrize("written", ["2", "2_1", "1.10", "007", "1e3"])
def test_a_bare_number_becomes_the_text_that_was_written(written):
    assert section(f"name: {written}").name == written


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mdoe: fast", '4: "mdoe" is no key; closest is "mode"'),
        ("Name: b", '4: "name" is given twice, first on line 3; keep one'),
        ("mode: slow", '4: "mode" is "slow"; write "fast" or "exact"'),
        ("is_on: maybe", '4: "is_on" is "maybe"; write true or false'),
        ("is_on:", '4: "is_on" is null; write true or false'),
        ("steps: [1,\n      2.5]", '5: "steps" holds 2.5; write a whole number'),
        ("steps: true", '4: "steps" is true; write a whole number'),
        ("steps: .inf", '4: "steps" is Infinity; write a whole number'),
        ("margin: 1,250", '4: "margin" is "1,250"; that is ambiguous, so write 1250 or 1.2500'),
        ("Margin: -1", '4: "Margin" is -1; it should be greater than or equal to 0'),
    ],
)
def test_errors_give_place_value_and_fix(line, message):
    with pytest.raises(InputError) as caught:
        section("name: a", line)
    assert str(caught.value) == f"r.yaml:{message}"


def test_a_missing_key_is_placed_at_its_section():
    with pytest.raises(InputError) as caught:
        section("is_on: true")
    assert str(caught.value) == 'r.yaml:2: "name" is missing; add it'
