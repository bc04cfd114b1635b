"""Where a recorded job hangs."""

from collections import defaultdict

from opscope.comm.recording.stalls import Hang
from opscope.report.hangs import headline, named_ranks, whereabouts_of_missing
from opscope.report.page.cards import Column, Remark, Row, Table, Tone
from opscope.report.sections.comm.layers import name_of

_COLUMNS = (
    Column("call", "text", "Each group's calls count from 0."),
    Column("ranks", "text"),
    Column("entered", "text"),
    Column("bytes", "count"),
    Column("layer", "name"),
    Column("phase", "text"),
    Column("from", "text"),
)


def hang_remarks(hang: Hang, is_live: bool, command: str) -> list[Remark]:
    name = name_of(hang.stalls[0].entered[0].path)
    first = Remark(headline(hang, is_live), command, name, "bad")
    return [first, *(Remark(text, tone="bad") for text in whereabouts_of_missing(hang))]


def stalls_table(hang: Hang) -> Table:
    rows = []
    for stall in hang.stalls:
        call = f"{stall.number} in {stall.entered[0].group}"
        alike = defaultdict(list)
        for each in stall.entered:
            alike[each.op, each.bytes, name_of(each.path), each.phase, each.source].append(
                each.rank
            )
        for cells, ranks in alike.items():
            tone: Tone | None = "bad" if stall.is_mismatch else None
            rows.append(Row([call, named_ranks(ranks), *cells], cells[2], tone=tone))
        if stall.missing:
            nothing = [None] * (len(_COLUMNS) - 3)
            rows.append(Row([call, named_ranks(stall.missing), "missing", *nothing], tone="bad"))
    note = "The oldest comes first, since later ones tend to be its echoes."
    return Table(title="Where it stopped", columns=_COLUMNS, rows=rows, note=note)
