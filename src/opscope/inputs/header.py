"""Finding the separator and the header of delimited text, from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.limits import MAX_TITLE_ROWS
from opscope.inputs.numbers import readings
from opscope.inputs.rows import NO_SEPARATOR, Row, sample_rows
from opscope.inputs.words import fold, shown

_SAMPLED_LINES = 1000
# Among equally good ones the first wins. Commas are last, as they also occur in text and numbers.
_SEPARATORS = ("\t", ";", "|", ",")


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of the header or, if there is none, of the data
    has_header: bool


def find_layout(file: Path, text: str, expected: Sequence[str]) -> Layout:
    # Excel puts "sep=;" on top to name the separator.
    declared = re.match(r'\s*"?sep=([^\n"])"?[,;\t ]*\n', text, flags=re.IGNORECASE)
    separators = (declared[1],) if declared else _SEPARATORS
    lines = _first_lines(text)[bool(declared) :]
    samples = {each: sample_rows(lines, each) for each in (*separators, NO_SEPARATOR)}
    if not all(samples.values()):
        raise InputError(f"{file}: the table has no rows of data; add some")
    spaced = {each: _spaced_lines(lines, each) for each in samples}
    return (
        _by_names(file, samples, spaced, {fold(name) for name in expected})
        or _by_shape(file, samples, spaced, expected)
        or _one_column(file, samples[NO_SEPARATOR], expected)
    )


def _first_lines(text: str) -> list[tuple[int, str]]:
    lines, number, counted_to = [], 1, 0
    for found in islice(re.finditer(r"^.*?\S.*", text, flags=re.MULTILINE), _SAMPLED_LINES):
        number += text.count("\n", counted_to, found.start())
        counted_to = found.start()
        lines.append((number, found[0]))
    return lines


def _spaced_lines(lines: list[tuple[int, str]], separator: str) -> set[int]:
    """Return the lines in which the separator could be punctuation: "well, yes" or "1,000"."""
    if separator not in ",;":
        return set()
    bare = re.compile(rf"(?<![0-9]){separator}(?! )|{separator}(?![ 0-9])")
    return {line for line, text in lines if not bare.search(text)}


def _by_names(
    file: Path, samples: dict[str, list[Row]], spaced: dict[str, set[int]], names: set[str]
) -> Layout | None:
    """Take the row with the most expected names for the header."""
    candidates = []
    for separator, rows in samples.items():
        for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
            matches = len(names & {fold(cell) for cell in row.cells})
            if not matches or (len(row.cells) == 1 and separator != NO_SEPARATOR):
                continue
            if index and matches == 1 and any(map(readings, row.cells)):
                continue
            # A title or a sentence can hold an expected name too. In falling order of trust:
            # a row shaped like those below, a lone name, and what may be prose with a comma.
            fits = len(row.cells) > 1 and _agreement(rows[index:]) >= 0.5
            is_prose = row.line in spaced[separator] and not _has_number_column(rows[index + 1 :])
            trust = (fits and not is_prose, separator == NO_SEPARATOR, fits)
            candidates.append(((matches, trust, -row.line), separator, index))
    if not candidates:
        return None
    (matches, _, _), separator, index = max(candidates, key=lambda candidate: candidate[0])
    rows = samples[separator]
    header, above = rows[index], rows[max(index - 2, 0) : index]
    amid_rows = len(above) == 2 and above[0].line == header.line - 2
    amid_rows = amid_rows and all(row.filled == header.filled for row in above)
    if matches == 1 and amid_rows and not _has_number_column(rows[index + 1 :]):
        raise InputError(
            f"{file}:{header.line}: {shown(' '.join(header.cells))} could be the header or a row "
            "of data; put the header on the first line, or a blank line above it"
        )
    return Layout(separator, header.line, has_header=True)


def _by_shape(
    file: Path, samples: dict[str, list[Row]], spaced: dict[str, set[int]], expected: Sequence[str]
) -> Layout | None:
    """Take the separator that gives most rows the same number of cells."""
    candidates = []
    for separator, rows in samples.items():
        body = _below_title(rows)
        first, agreement = body[0], _agreement(body)
        has_header = not expected or _is_header(body)
        is_prose = all(row.line in spaced[separator] for row in body)
        is_prose = is_prose and not _has_number_column(body[1:] or body)
        on_top = first is rows[0]
        if is_prose:
            is_possible = on_top and has_header and agreement == 1
        else:
            is_possible = agreement >= 0.5 and (on_top or has_header)
        if len(first.cells) > 1 and is_possible:
            layout = Layout(separator, first.line, has_header)
            candidates.append(((not is_prose, agreement), layout, first))
    if not candidates:
        return _by_first_row(samples, spaced)
    (is_sure, _), layout, first = max(candidates, key=lambda candidate: candidate[0])
    if expected and not is_sure:
        raise _unsure(file, first, layout.separator, expected)
    return layout


def _by_first_row(samples: dict[str, list[Row]], spaced: dict[str, set[int]]) -> Layout | None:
    """Take `review,stars` for a header though the rows disagree, so that they get the blame."""
    for separator, (first, *_) in samples.items():
        is_names = len(first.cells) > 1 and all(map(_is_word, first.cells))
        if is_names and first.line not in spaced[separator]:
            return Layout(separator, first.line, has_header=True)
    return None


def _one_column(file: Path, rows: list[Row], expected: Sequence[str]) -> Layout:
    first, *others = rows
    if not expected:
        return Layout(NO_SEPARATOR, first.line, has_header=True)
    has_header = _is_word(first.cells[0])
    if has_header and any(_is_word(row.cells[0]) for row in others):
        raise _unsure(file, first, NO_SEPARATOR, expected)
    return Layout(NO_SEPARATOR, first.line, has_header)


def _unsure(file: Path, row: Row, separator: str, expected: Sequence[str]) -> InputError:
    return InputError(
        f"{file}:{row.line}: {shown(f'{separator} '.join(row.cells))} could be the header or a "
        f"row of data; begin the file with a header that names a column {shown(expected[0])}"
    )


def _below_title(rows: list[Row]) -> list[Row]:
    """Skip the rows on top that have fewer cells, or fewer filled ones, than the table's."""
    [(width, _)] = Counter(len(row.cells) for row in reversed(rows)).most_common(1)
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        # A spreadsheet pads a title with empty cells. Only a row index goes without a name.
        needed = max((each.filled for each in rows[index:]), default=0) - (not row.cells[0])
        if len(row.cells) >= width and row.filled >= min(needed, width // 2 + 1):
            return rows[index:]
    return rows


def _agreement(rows: list[Row]) -> float:
    """Return the share of the later rows that have as many cells as the first."""
    first, *others = rows
    same = sum(len(row.cells) == len(first.cells) for row in others)
    return same / len(others) if others else 1


def _has_number_column(rows: list[Row]) -> bool:
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(all(map(readings, column)) for column in columns)


def _is_header(rows: list[Row]) -> bool:
    """Say whether the first row is of names: no number, no sentence, nothing that recurs below."""
    first, *others = rows
    below = {each for row in others if row.cells != first.cells for each in enumerate(row.cells)}
    return not any(
        readings(cell) or len(cell.split()) > 4 or cell[-1] in "!." or (index, cell) in below
        for index, cell in enumerate(first.cells)
        if cell
    )


def _is_word(cell: str) -> bool:
    return cell.isidentifier() and not readings(cell)
