import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.inputs.numbers import is_ambiguous, readings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 12 ", {".": 12, ",": 12}),
        ("0,125", {",": 0.125}),
        ("-1.5E3", {".": -1500}),
        ("1,234", {".": 1234, ",": 1.234}),
        ("1,234.5", {".": 1234.5}),
        ("1.234.567", {",": 1234567}),
        ("1\u00a0234,5", {",": 1234.5}),
        ("\N{MINUS SIGN}\uff13", {".": -3, ",": -3}),
        ("-Inf", {".": -math.inf, ",": -math.inf}),
    ],
)
def test_readings(text, expected):
    assert readings(text) == expected


@pytest.mark.parametrize("text", ["", "n/a", "1,2,3", "1 2", "2_1", "10²", "½", "5%", "(3)", "."])
def test_not_numbers(text):
    assert readings(text) == {}


def test_nan_is_not_ambiguous():
    assert not is_ambiguous(readings("NaN"))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**12), 10**12), st.sampled_from([".", ". ", ".,", ",", ", ", ",.", ".'"]))
def test_any_convention_reads_back(hundredths, convention):
    mark, separator = convention[0], convention[1:]
    text = f"{hundredths / 100:,.2f}".translate({ord("."): mark, ord(","): separator})
    assert readings(text) == {mark: hundredths / 100}
