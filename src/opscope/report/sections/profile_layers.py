"""A round's time by layer, module and kernel: as a table, an icicle and a roofline."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opscope.ops.identity import ROOT_NAME
from opscope.report.page.cards import Axis, Cell, Chart, Column, Icicle, Node, Row, Series, Table
from opscope.report.page.tables import duration_text
from opscope.timing import summary
from opscope.timing.summary import SectionSummary
from opscope.timing.tree import Branch

_MOST_TILES, _MOST_POINTS, _MOST_KINDS = 1200, 500, 6
_COLUMNS = (
    Column("layer, module or kernel", "name"),
    Column("time", "ns", has_bars=True),
    Column("of round", "share"),
    Column("calls", "count", "Of kernels"),
    Column("work", "share", "Of its time: threads computed their shares of a parallel region"),
    Column("serial", "share", "Of its time: the caller worked alone"),
    Column("waiting", "share", "Of its time: threads were waking up, or stood at a barrier"),
    Column("unseen", "share", "Of its time: its threads cannot be seen"),
    Column("arithmetic", "flop/s", "Predicted from the shapes, over the measured time"),
    Column("traffic", "bytes/s", "Predicted from the shapes, over the measured time"),
    Column("peak memory", "bytes", "Of live tensors, above that at the start of the round"),
)


def layer_table(part: SectionSummary, tree: Sequence[Branch]) -> Table:
    labelled = zip(tree, _labels(tree), strict=True)
    return Table(
        title=f"Time by layer: {part.name}",
        note="Means per round, in the order of running, without opscope's own time.",
        columns=_COLUMNS,
        rows=[Row(_cells(label, row), row.name, depth) for (row, depth, _), label in labelled],
    ).without_empty_columns()


def _cells(label: str, row: summary.Row) -> list[Cell]:
    waits_ns = row.wake_up_ns + row.barrier_ns + row.inner_wait_ns
    parts_ns = row.work_ns, row.serial_ns, waits_ns, row.unseen_ns
    shares = [round(ns / max(row.time_ns, 1), 3) or None for ns in parts_ns]
    rates = row.flops_per_s, row.bytes_per_s
    time = row.time_ns, round(row.share, 4)
    return [label, *time, row.calls, *shares, *rates, row.peak_memory_bytes]


def _labels(tree: Sequence[Branch]) -> Iterator[str]:
    """Each is what its name adds to the one above."""
    above: list[str] = []
    for row, depth, kernel in tree:
        above[depth:] = [row.name]
        if kernel is None and depth:
            yield row.name.removeprefix(f"{above[-2]}.")
        else:
            yield kernel or (". (the root)" if row.name == ROOT_NAME else row.name)


def layer_icicle(part: SectionSummary, tree: Sequence[Branch], rest: str) -> Icicle:
    """`rest` is what to call the time that is in no op."""
    times_ns = sorted((branch.row.time_ns for branch in tree), reverse=True)
    # No part takes longer than its whole, so what is kept is still a tree.
    least_ns = times_ns[_MOST_TILES] if len(tree) > _MOST_TILES else -1
    nodes = [Node(f"{part.name}: {duration_text(part.round_ns)}", None, part.round_ns)]
    above = [0]
    for (row, depth, _), label in zip(tree, _labels(tree), strict=True):
        if row.time_ns > least_ns or not depth:
            above[depth + 1 :] = [len(nodes)]
            nodes.append(Node(label, above[depth], row.time_ns, row.name))
    note = "Width is time. Click a tile to select it and look inside, and the top one to go back."
    if len(nodes) <= len(tree):
        note += f" Aggregated: parts of up to {duration_text(least_ns)} are left in their wholes."
    nodes.append(Node(rest, 0, part.between_ops_ns))
    return Icicle(title=f"Icicle by layer: {part.name}", note=note, nodes=nodes)


def roofline(part: SectionSummary, tree: Sequence[Branch]) -> Iterator[Chart]:
    ops = [b for b in tree if b.kernel and b.row.flops_per_s and b.row.bytes_per_s]
    shown = sorted(ops, key=lambda op: -op.row.time_ns)[:_MOST_POINTS]
    if not shown:
        return
    time_ns: Counter[str | None] = Counter()
    for op in shown:
        time_ns[op.kernel] += round(op.row.time_ns)
    named = dict(time_ns.most_common(_MOST_KINDS))
    kinds: dict[str | None, list[summary.Row]] = defaultdict(list, {name: [] for name in named})
    for op in shown:
        kinds[op.kernel if op.kernel in named else None].append(op.row)
    roof = list(_roof(part, [op.row for op in shown]))
    note = "A point is an op, and its area is its time. Its work is predicted from its shapes. "
    note += (
        "Under the slope, memory limits it, and under the flat, arithmetic; data in cache and "
        "narrow types can pass the roof."
        if roof
        else "There is no roof, as the peaks of the hardware that ran them were not measured."
    )
    if len(ops) > len(shown):
        note += f" Only the {len(shown):,} slowest of {len(ops):,} ops are here."
    yield Chart(
        title=f"Roofline: {part.name}",
        note=note,
        x=Axis("FLOP per byte moved", is_log=True),
        y=Axis("arithmetic", "flop/s", is_log=True),
        series=[*(_points(kernel, rows) for kernel, rows in kinds.items()), *roof],
    )


def _intensity(row: summary.Row) -> float:
    return (row.flops_per_s or 0) / (row.bytes_per_s or 1)


def _points(kernel: str | None, rows: Sequence[summary.Row]) -> Series:
    return Series(
        (kernel or "others").removeprefix("aten."),
        [_intensity(row) for row in rows],
        [row.flops_per_s for row in rows],
        "points",
        names=[row.name for row in rows],
        tips=[f"{duration_text(row.time_ns)}, {row.share:.1%} of the round" for row in rows],
        sizes=[row.time_ns for row in rows],
        tone=None if kernel else "muted",
    )


def _roof(part: SectionSummary, rows: Sequence[summary.Row]) -> Iterator[Series]:
    flops, moved = part.peak_flops_per_s, part.peak_bytes_per_s
    if flops and moved and any(row.flops_of_peak for row in rows):
        known = [flops / moved, *map(_intensity, rows)]
        x = [min(known) / 2, flops / moved, max(known) * 2]
        yield Series("the CPU's peak", x, [x[0] * moved, flops, flops], "guide")
