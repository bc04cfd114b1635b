"""What each layer sends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from opscope.comm.viewing.traffic import Sum, Traffic
from opscope.ops.identity import path_name
from opscope.report.page.cards import Axis, Card, Chart, Column, Row, Series, Table
from opscope.report.sections.comm.calls import largest_first, share
from opscope.store.events import layer_of

_NO_LAYER = "(no layer)"
_MOST_BARS, _MOST_FLAT_BARS = 300, 20


def name_of(path: str | None) -> str | None:
    """An empty path is what concerns the whole model, or lies outside it."""
    return path_name(path) if path else None


def layer_cards(step: Traffic) -> Iterator[Card]:
    layers: dict[str, list[Sum]] = defaultdict(list)
    for each in step.by("path", "op", "group"):
        path = each.event.path or ""
        layers[layer_of(path) or path].append(each)
    if any(layers):
        ops = [each.event.op for each in largest_first(step.by("op"))]
        yield _bars(layers, ops)
        yield _tree(layers, step.is_timed)


def _bars(layers: dict[str, list[Sum]], ops: Sequence[str]) -> Chart:
    heaviest = sorted(filter(None, layers), key=lambda layer: -_bytes(layers[layer]))
    kept = set(heaviest[:_MOST_BARS])
    shown = [layer for layer in layers if layer in kept]
    names = [name_of(layer) for layer in shown]
    lies_flat = len(shown) <= _MOST_FLAT_BARS
    by_layer, by_size = Axis(unit="name"), Axis("bytes in a step", "bytes")

    def series(op: str) -> Series:
        sizes = [_bytes([e for e in layers[layer] if e.event.op == op]) for layer in shown]
        lengths = [size or None for size in sizes]
        x, y = (lengths, names) if lies_flat else (names, lengths)
        return Series(op, x, y, "bars", names)

    notes = ["What belongs to no layer is in the table alone."] * ("" in layers)
    if len(heaviest) > _MOST_BARS:
        notes.append(f"These are the {_MOST_BARS} of {len(heaviest):,} that send most.")
    return Chart(
        title="Bytes by layer",
        x=by_size if lies_flat else by_layer,
        y=by_layer if lies_flat else by_size,
        series=list(map(series, ops)),
        is_stacked=True,
        is_wide=True,
        note=" ".join(notes),
    )


def _tree(layers: dict[str, list[Sum]], is_timed: bool) -> Table:
    total_bytes = sum(map(_bytes, layers.values()))

    def row(path: str, sums: Sequence[Sum], depth: int) -> Row:
        kinds = dict.fromkeys(f"{e.event.op} in {e.event.group}" for e in largest_first(sums))
        amounts = sum(each.calls for each in sums), _bytes(sums), share(_bytes(sums), total_bytes)
        time = [sum(each.taken_ns for each in sums) or None] * is_timed
        name = name_of(path)
        return Row([name or _NO_LAYER, ", ".join(kinds), *amounts, *time], name, depth)

    rows = []
    for layer, sums in layers.items():
        parts = defaultdict(list)
        for each in sums:
            parts[each.event.path or ""].append(each)
        rows.append(row(layer, sums, 0))
        rows += [row(path, own, 1) for path, own in parts.items() if path != layer]
    columns = [
        Column("layer", "name"),
        Column("collectives", "text"),
        Column("calls", "count"),
        Column("bytes", "bytes", has_bars=True),
        Column("share of bytes", "share"),
        *[Column("time", "ns", has_bars=True)] * is_timed,
    ]
    return Table(title="What each layer sends in a step", columns=columns, rows=rows)


def _bytes(sums: Sequence[Sum]) -> float:
    return sum(each.bytes for each in sums)
