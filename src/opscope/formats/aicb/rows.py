"""The rows of AICB's CSV, with each cell checked."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from opscope.errors import InputError, closest
from opscope.formats.aicb import words
from opscope.inputs.columns import Table
from opscope.inputs.limits import MAX_ROWS
from opscope.inputs.words import fold, shown
from opscope.store.events import COMPUTE, MAX_RANKS

_MISSING = ("", "none", "null", "nan", "n/a", "-")
_LARGEST = 2**62
_SHAPES = re.compile(r"\(\s*\(([\d.\s]+)\)\s*\(([\d.\s]+)\)\s*\)")
_ROUNDED = re.compile(r"\dE\+")
_OTHER_GROUP = re.compile(r"CommGroup\.recorded_(\w+)")


class Row(NamedTuple):
    op: str
    group: str | None
    size: int | None
    bytes: int | None
    gemm: tuple[int, int, int, int] | None
    stage: str
    peer: int | None
    additional: str
    elapsed: float | None
    repeats: int


class _Column(Table):
    """The distinct texts of a table's column, so that each is read once. Empty ones are aside."""

    def __init__(self, table: Table, name: str, texts: list[str]) -> None:
        self.cells = list(dict.fromkeys(filter(None, texts)))
        super().__init__(table.file, [name], range(len(self.cells)), lambda _: [*self.cells])
        self._table, self._texts = table, texts

    def place(self, row: int) -> str:
        return self._table.place(self._texts.index(self.cells[row]))


def read_rows(table: Table, notices: list[str]) -> list[Row]:
    def texts(name: str, is_needed: bool = False) -> list[str]:
        if not is_needed and table.find(name) is None:
            return [""] * len(table)
        cells = table.texts(name)
        missing = {text for text in set(cells) if text.lower() in _MISSING}
        return ["" if text in missing else text for text in cells]

    ops = _named(table, "comm_type", texts("comm_type", True), words.OPS | words.ADDED_OPS)
    group_texts = texts("comm_group", True)
    groups = _named(table, "comm_group", group_texts, words.GROUPS | words.ADDED_GROUPS)
    messages = texts("msg_size", True)
    calls = list(zip(ops, groups, messages, strict=True))
    for op, group, message in dict.fromkeys(calls):
        is_sent = op not in (COMPUTE, words.EPOCH_END)
        needed = {"comm_type": op, "comm_group": group or not is_sent}
        needed["msg_size"] = message or not is_sent or op == "barrier"
        if lacking := next((name for name, value in needed.items() if not value), None):
            place = table.place(calls.index((op, group, message)))
            raise InputError(f'{place}: "{lacking}" is empty; fill it in')
    gemms = [_gemm(text) if op == COMPUTE else None for op, text in zip(ops, messages, strict=True)]
    messages = ["" if gemm else text for gemm, text in zip(gemms, messages, strict=True)]
    if rounded := next(filter(_ROUNDED.search, messages), None):
        notices.append(
            f"{table.place(messages.index(rounded))}: a spreadsheet has rounded msg_size to "
            f"{rounded}, so the bytes are not exact"
        )

    def whole(name: str, least: int, most: int) -> list[int | None]:
        cells = texts(name)
        return _whole(table, name, cells, least, most) if any(cells) else [None] * len(cells)

    counts = [1 if count is None else count for count in whole("count", 0, MAX_ROWS)]
    if sum(counts) > MAX_ROWS:
        raise InputError(f'{table.file}: "count" adds up to over {MAX_ROWS:,} events; lower it')
    ends = zip(whole("src", 0, MAX_RANKS), whole("dst", 0, MAX_RANKS), strict=True)
    columns = (
        ops,
        groups,
        whole("comm_group_size", 1, MAX_RANKS),
        # AICB's arithmetic leaves fractions of a byte.
        [n and math.ceil(n) for n in _numbers(table, "msg_size", messages, 0, _LARGEST)],
        gemms,
        texts("stage"),
        [dst if src is None else src for src, dst in ends],
        [text and fold(text) for text in texts("additional")],
        _numbers(table, "_elapsed_time", texts("_elapsed_time"), 0, _LARGEST // 10**6),
        counts,
    )
    return list(map(Row._make, zip(*columns, strict=True)))


def _named(
    table: Table, column: str, texts: list[str], known: Mapping[str, str]
) -> list[str | None]:
    by_fold = {fold(theirs): ours for theirs, ours in known.items()}
    found: dict[str, str | None] = {"": None}
    for text in dict.fromkeys(filter(None, texts)):
        word = text.rpartition(".")[2]
        other = _OTHER_GROUP.fullmatch(text)
        found[text] = other[1] if other else by_fold.get(fold(word))
        if found[text] is None:
            raise InputError(
                f'{table.place(texts.index(text))}: "{column}" is {shown(text)}, which AICB does '
                f"not have; closest is {shown(closest(word[:100], known))}"
            )
    return [found[text] for text in texts]


def _numbers(
    table: Table, column: str, texts: list[str], least: int, most: int
) -> list[float | None]:
    distinct = _Column(table, column, texts)
    found = dict(zip(distinct.cells, distinct.numbers(column), strict=True))
    for row, (text, number) in enumerate(found.items()):
        if not least <= number <= most:
            raise InputError(
                f'{distinct.place(row)}: "{column}" is {shown(text)}; '
                f"write a number from {least} to {most:,}"
            )
    return list(map(found.get, texts))


def _whole(table: Table, column: str, texts: list[str], least: int, most: int) -> list[int | None]:
    numbers = _numbers(table, column, texts, least, most)
    for row, number in enumerate(numbers):
        if number and number % 1:
            raise InputError(
                f'{table.place(row)}: "{column}" is {shown(texts[row])}; write a whole number'
            )
    return [None if number is None else int(number) for number in numbers]


def _gemm(text: str) -> tuple[int, int, int, int] | None:
    """Read `((2048 1 512) (512 1024))`."""
    shapes = _SHAPES.fullmatch(text)
    try:
        left, right = (
            [int(float(n)) for n in s.split()] for s in (shapes.groups() if shapes else ())
        )
        gemm = 1, math.prod(left[:-1]), right[-1], left[-1]
    except (ValueError, IndexError, OverflowError):
        return None  # It is then read as a number, which says what is wrong.
    return gemm if math.prod(gemm) < _LARGEST else None
