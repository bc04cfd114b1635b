"""A diff's errors: by depth, own against inherited, and by round."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from opscope.ops.identity import path_name
from opscope.report.page.cards import Axis, Chart, Series, Tone
from opscope.report.sections.diff_tree import Op
from opscope.report.sections.grids import grid_of
from opscope.values.diff.outcome import Finding, Outcome, Row

_MOST_POINTS = 2000
_STATUSES: dict[str, Tone | None] = {"rounding": "good", "open": "warn", "fault": "bad"}
_STATUSES |= {"inherited": "muted", "unjudged": "muted"}
_ERROR = Axis("relative error", is_log=True)


def diff_charts(outcome: Outcome, ops: Sequence[Op]) -> Iterator[Chart]:
    # A parameter's error is its own by nature, and says nothing of a rerun.
    has_own = any(r.own_error is not None and not _is_parameter(r) for op in ops for r in op.rows)
    charts = (
        _by_depth(ops, "forward", has_own),
        _own_against_inherited(ops, has_own),
        _by_depth(ops, "backward", has_own),
        _by_round(outcome, ops, has_own),
    )
    return (_on_log_scale(chart) for chart in charts if chart is not None)


def _by_depth(ops: Sequence[Op], phase: str, has_own: bool) -> Chart | None:
    layers = _by_layer(ops, phase)
    if not any(row.error for inside in layers.values() for op in inside for row in op.rows):
        return None
    stride = -(-len(layers) // _MOST_POINTS)
    names = [n for i, n in enumerate(layers) if i % stride == 0 or _blamed(layers[n])]
    totals = [_total(layers[name]) for name in names]
    series = [Series("total, as it leaves", names, totals, names=names)]
    if has_own:
        owns = [_most_own(row for op in layers[name] for row in op.rows) for name in names]
        errors = [row.own_error if row else None for row in owns]
        bounds = [row.bound if row else None for row in owns]
        series.append(Series("own", names, errors, names=names))
        series.append(Series("its bound", names, bounds, "guide", names))
    series += [_star(op, name, has_own) for name in names if (op := _blamed(layers[name]))]
    note = "A layer's own error is the largest of any op in it." if has_own else ""
    note += f" Aggregated: one layer in {stride} is drawn." if stride > 1 else ""
    title = "Error by depth" if phase == "forward" else "Error of the gradients by depth"
    return Chart(title=title, note=note, x=Axis("", "name"), y=_ERROR, series=series)


def _by_layer(ops: Sequence[Op], phase: str) -> dict[str, list[Op]]:
    """Containers are left out, unless one is at fault or there is nothing else."""
    layers: dict[str, list[Op]] = {}
    for op in ops:
        if op.branch.depth == 0:
            inside = layers.setdefault(path_name(op.branch.place.path), [])
        if op.branch.place.phase == phase:
            inside.append(op)
    layers = {name: inside for name, inside in layers.items() if inside}
    kept = {n: part for n, part in layers.items() if _blamed(part) or not part[0].is_container}
    return kept or layers


def _blamed(ops: Iterable[Op]) -> Op | None:
    return next((op for op in ops if op.is_finding), None)


def _total(inside: Sequence[Op]) -> float | None:
    """Prefer what the layer itself returns to what its parts do."""
    returned = [r for r in inside[0].rows if r.tensor.startswith(("output", "gradient of input"))]
    rows = returned or [row for op in inside for row in op.rows if not _is_parameter(row)]
    return max((row.error for row in rows), default=None)


def _most_own(rows: Iterable[Row]) -> Row | None:
    known = (row for row in rows if row.own_error is not None)
    return max(known, key=lambda row: row.own_error or 0, default=None)


def _own_against_inherited(ops: Sequence[Op], has_own: bool) -> Chart | None:
    def is_placed(row: Row) -> bool:
        return row.inherited_error is not None and bool(_made(row, has_own))

    worst = ((op, next(filter(is_placed, op.rows), None)) for op in ops if not op.is_finding)
    points = sorted(((op, row) for op, row in worst if row), key=lambda p: -_made(p[1], has_own))
    series = []
    for status, tone in _STATUSES.items():
        if part := [(op, row) for op, row in points[:_MOST_POINTS] if row.status == status]:
            x, y = [r.inherited_error for _, r in part], [_made(r, has_own) for _, r in part]
            names, tips = [op.branch.place.name for op, _ in part], [r.tensor for _, r in part]
            series.append(Series(status, x, y, "points", names, tips, tone=tone))
    if op := _blamed(ops):
        series.append(_star(op, op.worst.inherited_error or 0.0, has_own))
    made = "own" if has_own else "total"
    note = (
        "A point for each op. One that stands high made error; one far right was handed it."
        if has_own
        else "Own errors take a rerun, as with --replay. An op high for its place added error."
    )
    if points[_MOST_POINTS:]:
        note += f" Aggregated: the highest {_MOST_POINTS:,} of {len(points):,} are drawn."
    x_axis, y_axis = Axis("inherited error", is_log=True), Axis(f"{made} error", is_log=True)
    title = f"{made.capitalize()} against inherited error"
    return Chart(title=title, note=note, x=x_axis, y=y_axis, series=series) if series else None


def _by_round(outcome: Outcome, ops: Sequence[Op], has_own: bool) -> Chart | None:
    labels = {"output": "the model's output", "total": "largest total", "own": "largest own"}
    cells = [("output", round, error) for round, error in outcome.output_errors.items()]
    for row in (row for op in ops for row in op.rows):
        cells.append(("total", row.round, row.error))
        if has_own and row.own_error is not None:
            cells.append(("own", row.round, row.own_error))
    if len({round for _, round, _ in cells}) < 2:
        return None
    table = pa.table(list(zip(*cells, strict=True)), ["path", "round", "error"])
    lines, note = grid_of(table, list(labels), "round", "error").lines()
    series = [replace(line, label=labels[line.label], names=None) for line in lines]
    if op := _blamed(ops):
        series.append(_star(op, op.worst.round, has_own))
    if outcome.verdict == "fault":
        note += " The comparison ends with the first round that has a fault."
    return Chart(
        title="Error by round", note=note, x=Axis("round", "count"), y=_ERROR, series=series
    )


def _star(op: Op, x: str | float, has_own: bool) -> Series:
    return Series(op.status, [x], [_made(op.worst, has_own)], "star", [op.branch.place.name])


def _made(found: Row | Finding, has_own: bool) -> float:
    """Where a rerun has judged the others, a tensor without one was only passed on."""
    if has_own and (found.own_error is not None or isinstance(found, Row)):
        return found.own_error or 0.0
    return found.error or 0.0


def _is_parameter(row: Row) -> bool:
    return row.tensor.startswith("parameter")


def _on_log_scale(chart: Chart) -> Chart:
    """It has no place for zero or infinity, which are just the errors that matter most."""
    series, notes = list(chart.series), [chart.note]
    for letter in (letter for letter in "xy" if getattr(chart, letter).is_log):
        values = [value for each in series for value in getattr(each, letter) if value is not None]
        sizes = [math.log10(value) for value in values if 1e-200 < value < 1e200] or [0]
        low, high = 10.0 ** (math.floor(min(sizes)) - 1), 10.0 ** (math.ceil(max(sizes)) + 1)
        for index, each in enumerate(series):
            fitted = [v if v is None else min(max(v, low), high) for v in getattr(each, letter)]
            series[index] = replace(each, **{letter: fitted})  # type: ignore[arg-type]
        notes += [f"Zero is drawn at {letter} = {low:g}."] * any(v < low for v in values)
        notes += [f"A NaN or Inf is drawn at {letter} = {high:g}."] * any(v > high for v in values)
    return replace(chart, series=series, note=" ".join(dict.fromkeys(notes)).strip())
