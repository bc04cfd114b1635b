"""A table that has been read, and its columns as text or numbers."""

from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

from opscope.errors import InputError, closest
from opscope.inputs.numbers import both_ways, is_ambiguous, readings
from opscope.inputs.words import broken_character, either, fold, shown, tidy


class Table:
    """Rows count from 0. A column is converted only when it is asked for."""

    def __init__(
        self,
        file: Path,
        columns: list[str],
        lines: Sequence[int],
        load: Callable[[str], list[object]],
        place_prefix: str = "",
    ) -> None:
        if twice := [name for name, count in Counter(columns).items() if count > 1]:
            raise InputError(f"{file}: two columns are named {shown(twice[0])}; rename one")
        self.file = file
        self.columns = columns
        self._lines = lines
        self._load = load
        self._place_prefix = place_prefix

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, row: int) -> str:
        """Return `file:line`, or `file:row N` for a format that has no lines."""
        return f"{self.file}:{self._place_prefix}{self._lines[row]}"

    def find(self, *names: str) -> str | None:
        """Return the column for the first of the names that has one, blind to case and spaces."""
        for name in names:
            if name in self.columns:
                return name
            found = [column for column in self.columns if fold(column) == fold(name)]
            if len(found) > 1:
                raise InputError(
                    f"{self.file}: {shown(name)} could be the column {either(found)}; rename one"
                )
            if found:
                return found[0]
        return None

    def values(self, column: str) -> list[object]:
        """Return the cells as the file has them; None where a JSON row lacks the key."""
        found = self.find(column)
        if found is None:
            nearest = shown(closest(column, self.columns))
            raise InputError(f"{self.file}: {shown(column)} is no column; closest is {nearest}")
        return self._load(found)

    def texts(self, column: str) -> list[str]:
        """Return the cells stripped. An empty, null or absent one is ""."""
        values = self.values(column)
        # A long column repeats itself.
        distinct = {value for value in values if isinstance(value, str)}
        known = {text: tidy(text) for text in distinct if not broken_character(text)}
        return [
            known[v] if isinstance(v, str) and v in known else self._text(row, column, v)
            for row, v in enumerate(values)
        ]

    def _text(self, row: int, column: str, value: object) -> str:
        if isinstance(value, dict | list | bytes):
            raise self._error(row, column, value, "write text")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if fix := broken_character(text):
            raise self._error(row, column, value, fix)
        return "" if value is None else tidy(text)

    def numbers(self, column: str) -> list[float]:
        values = self.values(column)
        known = {text: readings(text) for text in {v for v in values if isinstance(v, str)}}
        cells = [known[v] if isinstance(v, str) else _readings(v) for v in values]
        # A cell such as 0,5 shows which decimal mark its whole column uses.
        proofs: dict[str, int] = {}
        for row, cell in enumerate(cells):
            if not cell:
                raise self._error(row, column, values[row], "write a number")
            if len(cell) == 1:
                proofs.setdefault(next(iter(cell)), row)
        if len(proofs) == 2:
            first, second = proofs.values()
            clash = f"but {self.place(first)} has {shown(values[first])}"
            raise self._error(second, column, values[second], "use one decimal mark", clash)
        doubts = [row for row, cell in enumerate(cells) if is_ambiguous(cell)]
        mark = next(iter(proofs), ".")
        if doubts and not proofs:
            # Nothing shows that a mark separates thousands, so it must be the table's decimal mark.
            mark = "," if self._has_decimal_commas() else "."
            for row in doubts:
                if mark not in str(values[row]):
                    fix = f"write {both_ways(cells[row])}"
                    raise self._error(row, column, values[row], fix, "which is ambiguous")
        return [cell[mark] for cell in cells]

    def _has_decimal_commas(self) -> bool:
        for column in self.columns:
            cells = [_readings(value) for value in self._load(column) if value]
            if all("," in cell for cell in cells) and any("." not in cell for cell in cells):
                return True
        return False

    def _error(self, row: int, column: str, value: object, fix: str, why: str = "") -> InputError:
        found = "empty" if value in (None, "") else shown(value)
        problem = f"{found}, {why}" if why else found
        return InputError(f"{self.place(row)}: {shown(column)} is {problem}; {fix}")


def _readings(value: object) -> dict[str, float]:
    if isinstance(value, str):
        return readings(value)
    if isinstance(value, int | float | Decimal):
        # By way of Decimal, an integer too large for a float becomes inf, as its text would.
        return dict.fromkeys(".,", value if isinstance(value, float) else float(Decimal(value)))
    return {}
