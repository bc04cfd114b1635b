"""What a page can show. Sections say it in these terms, and never write HTML or plotly.

Every string is text, and is escaped when it is drawn. A `name` is an op's printed name
(`ops.identity.place_name`): whatever has one takes part in selection and search.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# A share runs from 0 to 1. A ratio prints as 1.5x. A `name` column holds the row's name.
Unit = Literal[
    "text", "name", "number", "count", "share", "ratio", "ns", "bytes", "bytes/s", "flop/s"
]
# Without a tone, things take the palette's colours in turn.
Tone = Literal["bad", "warn", "good", "muted", "accent"]
Cell = str | float | None


@dataclass(frozen=True, kw_only=True)
class _Card:
    title: str
    # How to read it, and what was aggregated or left out.
    note: str = ""
    is_wide: bool = False


@dataclass(frozen=True)
class Column:
    title: str
    unit: Unit = "number"
    help: str = ""
    has_bars: bool = False


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    name: str | None = None
    # A row opens into the deeper rows that follow it.
    depth: int = 0
    # `bad` also opens the rows above it.
    tone: Tone | None = None


@dataclass(frozen=True, kw_only=True)
class Table(_Card):
    """A table, or a tree. The page drops the deepest and last rows of a huge one, and says so."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    is_wide: bool = True

    def without_empty_columns(self) -> "Table":
        places = range(len(self.columns))
        kept = [n for n in places if not n or any(row.cells[n] is not None for row in self.rows)]
        rows = [replace(row, cells=[row.cells[n] for n in kept]) for row in self.rows]
        return replace(self, columns=[self.columns[n] for n in kept], rows=rows)


@dataclass(frozen=True)
class Axis:
    """An axis of `text` or `name` has categories, in the order in which they first appear."""

    title: str = ""
    unit: Unit = "number"
    is_log: bool = False


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[Cell]
    y: Sequence[Cell]
    # A guide is a dashed line, such as a goal or a roof. A star marks what matters most.
    mark: Literal["line", "steps", "points", "bars", "guide", "star"] = "line"
    # One for each point, or one for the whole series.
    names: Sequence[str | None] | str | None = None
    # More to say on hover, for each point.
    tips: Sequence[str] | None = None
    # The points' areas are in proportion to these.
    sizes: Sequence[float] | None = None
    tone: Tone | None = None


@dataclass(frozen=True, kw_only=True)
class Chart(_Card):
    """Bars lie flat if `y` has the categories. Beyond 12 series there is no legend."""

    x: Axis
    y: Axis
    series: Sequence[Series]
    is_stacked: bool = False


@dataclass(frozen=True, kw_only=True)
class Heat(_Card):
    x: Axis
    columns: Sequence[Cell]
    rows: Sequence[str]
    names: Sequence[str | None]
    # Row by row, with the unit and the scale of `colour`.
    values: Sequence[Sequence[float | None]]
    colour: Axis
    # The ends of the scale, for maps that should compare. Without them it fits the values.
    ends: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Pie(_Card):
    labels: Sequence[str]
    values: Sequence[float]
    unit: Unit


@dataclass(frozen=True)
class Node:
    label: str
    # The index of an earlier node.
    parent: int | None
    # Its children's included.
    value: float
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Icicle(_Card):
    nodes: Sequence[Node]
    unit: Unit = "ns"
    is_wide: bool = True


@dataclass(frozen=True)
class Spans:
    """Arrays of one length. The last three index the timeline's lists of those names."""

    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    lane: NDArray[np.int64]
    kind: NDArray[np.int64]
    label: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Timeline(_Card):
    """Spans of a lane should not overlap. Give them all: the page merges what it cannot hold."""

    spans: Spans
    lanes: Sequence[str]
    # The legend, which gives the colours.
    kinds: Sequence[tuple[str, Tone | None]]
    # Each a text and a name.
    labels: Sequence[tuple[str, str | None]]
    # What to show first, if not everything.
    window_ns: tuple[int, int] | None = None
    is_wide: bool = True


Card = Table | Chart | Heat | Pie | Icicle | Timeline


@dataclass(frozen=True)
class Remark:
    """A plain sentence, and the command that acts on it."""

    text: str
    command: str | None = None
    name: str | None = None
    tone: Tone | None = None


@dataclass(frozen=True, kw_only=True)
class Section:
    """One run or result. A notebook shows it up to its first table, so `cards` may be lazy."""

    kind: str
    title: str
    # The answer.
    remarks: Sequence[Remark] = ()
    # Each a label and its value, as "Rounds" and "12".
    facts: Sequence[tuple[str, str]] = ()
    cards: Iterable[Card] = field(default_factory=tuple)
    # What qualifies the answer. They stand below it, before the cards.
    notices: Sequence[str] = ()
