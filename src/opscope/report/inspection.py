"""The result of `inspect`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from opscope.errors import InputError
from opscope.ops.identity import ROOT_NAME
from opscope.ops.selector import Depth
from opscope.report.notebook import Displayed
from opscope.report.text import non_finite

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

DEPTHS: tuple[Depth, ...] = get_args(Depth)
Topic = Literal["nan", "values", "outliers", "traffic", "time", "waiting", "int8", "fp8"]
# How each kind of number comes about.
NUMBERS = {
    **dict.fromkeys(("min", "max", "rms", "nan_count", "inf_count"), "measured"),
    **dict.fromkeys(("outlier_ratio", "duration_ns", "share", "wait_ns"), "measured"),
    **dict.fromkeys(("backward_ns", "int8_saved_ns"), "measured"),
    **dict.fromkeys(("int8_error", "fp8_error"), "emulated"),
    "sent_bytes": "predicted",
}


@dataclass(frozen=True)
class Row:
    """A layer, or a module or kernel in one. What could not be had is None."""

    name: str
    path: str
    kernel: str | None
    level: Depth
    type: str
    shape: list[int] | None = None
    dtype: str | None = None
    min: float | None = None
    max: float | None = None
    rms: float | None = None
    nan_count: int | None = None
    inf_count: int | None = None
    outlier_ratio: float | None = None
    duration_ns: float | None = None
    share: float | None = None
    wait_ns: float | None = None
    backward_ns: float | None = None
    int8_error: float | None = None
    fp8_error: float | None = None
    int8_saved_ns: float | None = None
    sent_bytes: int | None = None
    parts: "list[Row]" = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Finding:
    topic: Topic
    text: str
    # A command line or, for a model that has none, a line of Python.
    command: str
    # The layer or module that it is about, if there is one.
    name: str | None = None


@dataclass(frozen=True, repr=False)
class Inspection(Displayed):
    """Findings, and a row per layer. Printing it shows both."""

    folder: Path
    title: str
    findings: list[Finding]
    layers: list[Row]
    # How many rounds the values cover, and the time of one whole call.
    rounds: int
    duration_ns: float | None
    # The layout under which `sent_bytes` is predicted, in words.
    layout: str | None
    numbers: dict[str, str]
    notices: list[str]

    def __repr__(self) -> str:
        from opscope.report.inspection_text import render_inspection

        return "\n".join(render_inspection(self, pruned(self.layers, "layer"), None))

    def to_pandas(self, depth: Depth = "layer") -> Any:
        """Return a DataFrame with a row per layer; with "module" or "kernel", their parts too."""
        layers = pruned(self.layers, checked_depth(depth, "depth"))
        return Displayed.to_pandas(replace(self, layers=layers))

    def _records(self) -> list[dict[str, Any]]:
        rows = (vars(row) for _, row in walk(self.layers))
        return [{name: value for name, value in row.items() if name != "parts"} for row in rows]

    def _section(self) -> "Section":
        from opscope.report.sections.inspection import inspection_section

        return inspection_section(self)


def walk(rows: Iterable[Row], depth: int = 0) -> Iterator[tuple[int, Row]]:
    """Yield each row, with how deep it lies, and then its parts."""
    for row in rows:
        yield depth, row
        yield from walk(row.parts, depth + 1)


def pruned(rows: Iterable[Row], depth: Depth) -> list[Row]:
    """Leave out the parts that lie below a depth."""
    kept = DEPTHS[: DEPTHS.index(depth) + 1]
    return [
        replace(row, parts=pruned((part for part in row.parts if part.level in kept), depth))
        for row in rows
    ]


def checked_depth(typed: str, option: str) -> Depth:
    for depth in DEPTHS:
        if depth == typed:
            return depth
    raise InputError(f'{option}: "{typed}" cannot be used; give layer, module or kernel')


def peak(row: Row) -> float:
    return max(abs(row.min or 0), abs(row.max or 0))


def waiting_share(row: Row) -> float | None:
    return row.wait_ns / row.duration_ns if row.duration_ns and row.wait_ns is not None else None


def non_finite_counts(row: Row) -> str | None:
    return non_finite(row.nan_count, row.inf_count) if row.nan_count or row.inf_count else None


def spoken(name: str) -> str:
    """Within a sentence, `.` or `3` would not read as a name."""
    return "the model" if name == ROOT_NAME else f"module {name}" if name.isdecimal() else name


def bound(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    """Two digits say enough of an error or a share."""
    if not share or abs(share) >= 1e4:
        return f"{share:.1e}x" if share else "0%"
    return (
        f"{share:,.0%}" if abs(share) >= 0.0995 else f"{100 * share:.{1 + (abs(share) < 0.001)}f}%"
    )


def times(ratio: float) -> str:
    return f"{ratio:.1e}x" if ratio >= 1e7 else f"{float(f'{ratio:.2g}'):,.0f}x"
