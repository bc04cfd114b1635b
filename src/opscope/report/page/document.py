"""Sections as one page that works offline, or as a fragment for a notebook."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from opscope.messages import printable
from opscope.report.page.cards import Card, Section, Table, Timeline
from opscope.report.page.spans import packed
from opscope.report.page.tables import DrawnRow, drawn_rows
from opscope.version import VERSION

# A page's timelines share the first, at 27 bytes a span, and its tables the second.
_SPANS, _ROWS = 160_000, 6_000
_LEAST_SPANS, _LEAST_ROWS, _NOTEBOOK_ROWS = 4_000, 150, 60
_SCRIPTS = ("selection", "theme", "queue", "tables", "charts", "timeline", "main")


@dataclass(frozen=True)
class _Drawn:
    card: Card
    note: str
    rows: list[DrawnRow] = field(default_factory=list)
    # JSON for the scripts, unless it is a table.
    data: str = ""


def page(sections: Sequence[Section]) -> str:
    cards = [list(section.cards) for section in sections]
    every = [card for part in cards for card in part]
    spans = [len(card.spans.start_ns) for card in every if isinstance(card, Timeline)]
    rows = [len(card.rows) for card in every if isinstance(card, Table)]
    room = _fair_share(spans, _SPANS, _LEAST_SPANS), _fair_share(rows, _ROWS, _LEAST_ROWS)
    has_charts = len(spans) + len(rows) < len(every)
    return _template("page.html").render(
        sections=[
            (section, [_drawn(card, *room) for card in part])
            for section, part in zip(sections, cards, strict=True)
        ],
        version=VERSION,
        style=_asset("page.css"),
        plotly=_plotly() if has_charts else "",
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def fragment(section: Section) -> str:
    """It has no script, which a saved notebook would not run, and no megabytes of plotly."""
    table = next((card for card in section.cards if isinstance(card, Table)), None)
    drawn = None
    if table is not None:
        shown = [row.row for row in drawn_rows(table, _ROWS) if row.is_shown]
        drawn = _drawn(dataclasses.replace(table, rows=shown), 0, _NOTEBOOK_ROWS)
    return _template("fragment.html").render(section=section, drawn=drawn)


def _fair_share(sizes: Sequence[int], room: int, least: int) -> int:
    """The most that any one may have, when the small ones have all that they need."""
    for index, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - index) > room:
            return max(least, room // (len(sizes) - index))
        room -= size
    return max(sizes, default=least)


def _drawn(card: Card, most_spans: int, most_rows: int) -> _Drawn:
    if isinstance(card, Table):
        rows = drawn_rows(card, most_rows)
        is_cut = len(rows) < len(card.rows)
        said = f"Only {len(rows):,} of {len(card.rows):,} rows are here." if is_cut else ""
        return _Drawn(card, f"{card.note} {said}".strip(), rows)
    data, said = packed(card, most_spans) if isinstance(card, Timeline) else (vars(card), "")
    text = json.dumps(_plain(data) | {"type": type(card).__name__}, separators=(",", ":"))
    # Within a script element, only "<" can end the data or start a comment.
    return _Drawn(card, f"{card.note} {said}".strip(), data=text.replace("<", "\\u003c"))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        # Six digits are more than a chart shows, and a gap is how it shows NaN and Inf.
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, str):
        return value if value.isprintable() else "\n".join(map(printable, value.split("\n")))
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    fields = value if isinstance(value, dict) else vars(value)
    return {key: _plain(item) for key, item in fields.items()}


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template(name)


def _asset(name: str) -> str:
    return (resources.files("opscope.report.page") / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
