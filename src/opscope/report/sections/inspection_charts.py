"""An inspection's columns by depth, so that its findings can be seen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opscope.report.inspection import Inspection, Row, peak
from opscope.report.page.cards import Axis, Chart, Series

_DEPTH = Axis(unit="text")
# A deeper model shows its first layers, and the table has them all.
_MOST_LAYERS = 600
# Longer ticks would take the room of the plot.
_TICK_LENGTH = 14


def charts_of(inspection: Inspection) -> Iterator[Chart]:
    layers = inspection.layers[:_MOST_LAYERS]
    outlier = next((f.name for f in inspection.findings if f.topic == "outliers"), None)
    charts = _values(layers, outlier), _time(layers), _errors(layers), _int8(layers), _sent(layers)
    cut = f" Only the first {_MOST_LAYERS} layers are here." * (layers != inspection.layers)
    return (replace(chart, note=chart.note + cut) for chart in charts if chart.series)


def _series(
    layers: Sequence[Row], label: str, of: Callable[[Row], float | None], **style: Any
) -> list[Series]:
    """Return none if it would be empty."""
    names, values = [layer.name for layer in layers], list(map(of, layers))
    return [Series(label, _ticks(layers), values, names=names, **style)] if any(values) else []


def _ticks(layers: Sequence[Row]) -> list[str]:
    """Use each name's last part and, if others end alike, the first part that differs."""
    parts = [layer.name.split(".") for layer in layers]
    ticks = []
    for own in parts:
        alike = [other for other in parts if other[-1] == own[-1]]
        spans = (
            n for n, _ in enumerate(own) if len({tuple(other[: n + 1]) for other in alike}) > 1
        )
        telling = next(spans, None)
        head = "" if telling is None else f"{own[telling][:3]} "
        is_long = len(head + own[-1]) > _TICK_LENGTH
        ticks.append(head + (own[-1].rpartition("_")[2] if is_long else own[-1]))
    return ticks if len(set(ticks)) == len(ticks) else [layer.name for layer in layers]


def _values(layers: Sequence[Row], outlier: str | None) -> Chart:
    series = [
        *_series(layers, "peak over median", lambda row: row.outlier_ratio, tone="warn"),
        *_series(layers, "largest output", lambda row: peak(row) or None, tone="accent"),
    ]
    for row, tick in zip(layers, _ticks(layers), strict=True):
        if f"{outlier}.".startswith(f"{row.name}."):
            series.append(Series(_end_of(outlier), [tick], [row.outlier_ratio], "star", outlier))
    return Chart(
        title="Values and outliers by depth",
        note="Measured. A layer's outlier is the worst among its modules' activations.",
        x=_DEPTH,
        y=Axis(is_log=True),
        series=series,
    )


def _end_of(name: str | None) -> str:
    return ".".join((name or "").split(".")[-2:])


def _time(layers: Sequence[Row]) -> Chart:
    def working(row: Row) -> float:
        return (row.duration_ns or 0) - (row.wait_ns or 0)

    return Chart(
        title="Time by depth",
        note="Measured, for one call. Threads wait as they wake up, and for each other.",
        x=_DEPTH,
        y=Axis(unit="ns"),
        series=[
            *_series(layers, "working", working, mark="bars", tone="accent"),
            *_series(layers, "waiting", lambda row: row.wait_ns, mark="bars", tone="warn"),
            *_series(layers, "backward", lambda row: row.backward_ns, mark="bars", tone="muted"),
        ],
        is_stacked=True,
    )


def _errors(layers: Sequence[Row]) -> Chart:
    return Chart(
        title="Error of INT8 and FP8 by depth",
        note="Emulated: the relative error of each layer's worst GEMM, given exact inputs.",
        x=_DEPTH,
        y=Axis(unit="share"),
        series=[
            *_series(layers, "INT8", lambda row: row.int8_error, mark="bars"),
            *_series(layers, "FP8", lambda row: row.fp8_error, mark="bars"),
        ],
    )


def _int8(layers: Sequence[Row]) -> Chart:
    def saved(row: Row, sign: int) -> float | None:
        return row.int8_saved_ns if sign * (row.int8_saved_ns or 0) > 0 else None

    return Chart(
        title="Time that INT8 saves by depth",
        note="Measured op by op, with no block fused.",
        x=_DEPTH,
        y=Axis(unit="ns"),
        series=[
            *_series(layers, "faster", lambda row: saved(row, 1), mark="bars", tone="good"),
            *_series(layers, "slower", lambda row: saved(row, -1), mark="bars", tone="bad"),
        ],
        is_stacked=True,
    )


def _sent(layers: Sequence[Row]) -> Chart:
    return Chart(
        title="Bytes sent by depth",
        note="Predicted: full buffers in one step, on a rank that holds the layer.",
        x=_DEPTH,
        y=Axis(unit="bytes"),
        series=_series(layers, "sent", lambda row: row.sent_bytes, mark="bars"),
    )
