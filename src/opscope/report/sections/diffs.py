"""A diff of values: the verdict, the model's tree with its errors, and the charts."""

from collections.abc import Iterator

from opscope.report.diffs import details, focus_on, headline
from opscope.report.page.cards import Card, Column, Remark, Row, Section, Table, Tone
from opscope.report.sections.diff_charts import diff_charts
from opscope.report.sections.diff_tree import Op, ops_of, place_of
from opscope.report.text import command
from opscope.values.diff.outcome import Outcome

_RANKED_ROWS, _UNMATCHED_ROWS = 100, 200
_TONES: dict[str, Tone] = {"fault": "bad", "differs": "warn"}
_RERUNS = {"model": "by rerunning the reference", "kernels": "by rerunning its kernels"}
_ERRORS = {
    "own_error": Column("own", "share", "The candidate against the rerun"),
    "bound": Column("bound", "share", "What rounding explains"),
    "inherited_error": Column("given", "share", "The largest error in what the op was given"),
    "error": Column("total", "share", "The candidate against the reference"),
}
_METRICS = {
    "euclidean_distance": Column("distance"),
    "max_absolute_error": Column("max abs"),
    "within_0_001": Column("<0.001", "share", "Elements with a smaller relative error"),
}


def diff_section(
    outcome: Outcome, settle_with: str | None, reference: str | None, candidate: str | None
) -> Section:
    model = next((module.type for module in outcome.modules if not module.path), "") or "the model"
    facts = {
        "Compared": f"{outcome.compared:,} tensors, of which {outcome.differing:,} differ",
        "Precision": outcome.precision,
        "Own errors": _RERUNS.get(outcome.rerun or "", ""),
    }
    return Section(
        kind="diff",
        title=f"{reference or model} against {candidate or 'its candidate'}",
        remarks=list(_remarks(outcome, settle_with, candidate)),
        facts=[fact for fact in facts.items() if fact[1]],
        cards=_cards(outcome),
        notices=outcome.notices,
    )


def _remarks(outcome: Outcome, settle_with: str | None, candidate: str | None) -> Iterator[Remark]:
    finding, focus = outcome.finding, focus_on(outcome.finding)
    look = command("show", candidate, *focus) if candidate and focus else None
    name = place_of(finding).name if finding else None
    yield Remark(headline(outcome), look, name, _TONES.get(outcome.verdict, "good"))
    if said := [f"{key.capitalize()}: {text}." for key, text in details(finding)]:
        yield Remark(" ".join(reversed(said)))
    if settle_with:
        yield Remark("To settle it:", settle_with)


def _cards(outcome: Outcome) -> Iterator[Card]:
    ops = ops_of(outcome)
    yield _tree(outcome, ops)
    if outcome.differing:
        yield from diff_charts(outcome, ops)
        yield _ranked(outcome)
    if any(outcome.unmatched.values()):
        yield _unmatched(outcome)


def _tree(outcome: Outcome, ops: list[Op]) -> Table:
    rows = []
    for op in ops:
        place, depth, label = op.branch
        cells = [label, op.type, op.status, op.worst.tensor]
        tone: Tone | None = "bad" if op.is_finding else "warn" if op.status == "fault" else None
        numbers = [*(getattr(op.worst, key) for key in _ERRORS), op.worst.round]
        rows.append(Row([*cells, *numbers], place.name, depth, tone))
    note = (
        "Each op's most suspect tensor, of any call and round. Errors are relative, in L2: an op "
        'makes its own error, and its inherited error is what it was "given".'
    )
    if len(outcome.rows) < outcome.compared:
        note += (
            f" Aggregated: here and below, only the {len(outcome.rows):,} most suspect of "
            f"{outcome.compared:,} tensors count."
        )
    texts = [Column(title, "text") for title in ("type", "status", "tensor")]
    columns = [Column("op", "name"), *texts, *_ERRORS.values(), Column("round", "count")]
    return Table(title="Model tree", note=note, columns=columns, rows=rows).without_empty_columns()


def _ranked(outcome: Outcome) -> Table:
    ranked = [row for row in outcome.rows[:_RANKED_ROWS] if row.status != "same"]
    shown = _ERRORS | _METRICS
    rows = [
        Row(
            [row.name, row.tensor, row.status, *(getattr(row, key) for key in shown)],
            place_of(row).name,
            tone=_TONES.get(row.status),
        )
        for row in ranked
    ]
    texts = [Column("op", "name"), Column("tensor", "text"), Column("status", "text")]
    table = Table(title="The most suspect tensors", columns=[*texts, *shown.values()], rows=rows)
    return table.without_empty_columns()


def _unmatched(outcome: Outcome) -> Table:
    rows = []
    for side, names in outcome.unmatched.items():
        if names:
            rows.append(Row([f"{len(names):,} only in the {side}"]))
            rows += [Row([name], name.partition(" ")[0], 1) for name in names[:_UNMATCHED_ROWS]]
    is_cut = any(names[_UNMATCHED_ROWS:] for names in outcome.unmatched.values())
    note = f"Only the first {_UNMATCHED_ROWS} of each side are here." if is_cut else ""
    return Table(title="Unmatched", note=note, columns=[Column("op or tensor", "name")], rows=rows)
