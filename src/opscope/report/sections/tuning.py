"""A tuning: what it gained and lost, the plan that it chose, and the ops before and after."""

from collections.abc import Iterator, Sequence

from opscope.messages import counted, size_text
from opscope.ops.identity import path_name
from opscope.report import tuning as text
from opscope.report.page.cards import (
    Axis,
    Card,
    Cell,
    Chart,
    Column,
    Remark,
    Row,
    Section,
    Series,
    Table,
)
from opscope.report.page.tables import duration_text
from opscope.report.sections.trials import trials_chart, trials_table
from opscope.report.text import number
from opscope.tuning.outcome import OpTable, Outcome, Share, SoFar, TunedOp
from opscope.tuning.space import label_of

_PLAN_COLUMNS = (
    Column("op", "name"),
    Column("kind", "text"),
    Column("runs in", "text"),
    Column("kernel", "text"),
    Column("weights", "count"),
    Column("error", "share", "Of its own output: root mean square, relative", has_bars=True),
    Column("in FP32", "ns", "Alone, on one thread"),
    Column("as tuned", "ns", "Alone, on one thread"),
    Column("why FP32", "text"),
)


def tuning_section(outcome: Outcome) -> Section:
    overall, speed = outcome.evidence.overall, outcome.speed
    is_doubted = outcome.evidence.verdict == "contradicted"
    sizes = map(size_text, (outcome.fp32_bytes, outcome.tuned_bytes))
    times = " → ".join(map(duration_text, (speed.before_ns, speed.after_ns)))
    score = "Score" if outcome.metric == "score" else f"Score ({outcome.metric})"
    return Section(
        kind="tuning",
        title=outcome.name,
        remarks=[
            Remark(f"{text.headline(outcome)}.", tone="good" if outcome.met_goal else "bad"),
            Remark(" ".join(text.evidence_lines(outcome)), tone="warn" if is_doubted else None),
        ],
        facts=[
            ("Model", f"{outcome.name}, on {outcome.data}"),
            (score, f"{number(overall.baseline)} → {number(overall.score)}"),
            ("Time", f"{times} for {text.what_was_timed(speed)}"),
            ("Size", " → ".join(sizes)),
        ],
        cards=_cards(outcome),
        notices=[*text.search_lines(outcome), *text.exceptions(outcome)],
    )


def search_section(folder: str, so_far: SoFar | None) -> Section:
    trials = so_far.trials if so_far else []
    passed = sum(trial.passed for trial in trials)
    found = f"; so far {passed} of {counted(len(trials), 'trial')} passed" if trials else ""
    answer = f"This search is unfinished{found}. Run the same tuning again to resume it."
    return Section(
        kind="tuning",
        title=folder,
        remarks=[Remark(answer, tone="warn")],
        cards=[trials_chart(so_far, None), trials_table(so_far)] if so_far and trials else [],
    )


def _cards(outcome: Outcome) -> Iterator[Card]:
    search = SoFar(outcome.metric, outcome.goal, outcome.trials)
    if outcome.trials:
        yield trials_chart(search, outcome.speed.speed_up)
    if outcome.op_table:
        yield _kinds(outcome.op_table)
    if outcome.ops:
        yield _plan(outcome.ops)
    if outcome.op_table:
        yield _kernels(outcome.op_table, outcome.speed.was_busy)
    if outcome.trials:
        yield trials_table(search)


def _plan(ops: Sequence[TunedOp]) -> Table:
    def cells(op: TunedOp) -> list[Cell]:
        what = path_name(op.path), op.kind, label_of(op.choice), op.backend
        return [*what, op.parameters, op.error, op.fp32_time_ns, op.time_ns, op.reason]

    # A plan that was given has no errors or times.
    return Table(
        title="The chosen plan",
        note="As it was tuned; later edits of plan.yaml are not here.",
        columns=_PLAN_COLUMNS,
        rows=[Row(cells(op), path_name(op.path)) for op in ops],
    ).without_empty_columns()


def _kinds(table: OpTable) -> Chart:
    kinds = [change.kind for change in table.kinds]
    before, after = [c.before_ns for c in table.kinds], [c.after_ns for c in table.kinds]
    tips = [
        f"{b / a:.1f}x as fast" if a else "fused away" for b, a in zip(before, after, strict=True)
    ]
    return Chart(
        title="Time by kind of op",
        note="For one run of the workload, under the profiler.",
        x=Axis("time", "ns"),
        y=Axis("", "text"),
        series=[
            Series("before", before, kinds, "bars", tone="muted"),
            Series("after", after, kinds, "bars", tips=tips),
        ],
    )


def _kernels(table: OpTable, was_busy: bool) -> Table:
    def cells(found: Share | None) -> list[Cell]:
        return [found.self_ns, found.share, found.calls] if found else [None] * 3

    before, after = ({row.name: row for row in side} for side in (table.before, table.after))
    by_share = sorted([*table.before, *table.after], key=lambda row: -row.share)
    columns = [Column("kernel", "name")]
    for side in ("before", "after"):
        columns += [Column(f"self time {side}", "ns"), Column("share", "share", has_bars=True)]
        columns.append(Column("calls", "count"))
    busy = " The times include waits for a core, as the machine was busy." if was_busy else ""
    return Table(
        title="Ops before and after",
        note=f"For one run of the workload, under the profiler.{busy}",
        columns=columns,
        rows=[
            Row([name, *cells(before.get(name)), *cells(after.get(name))])
            for name in dict.fromkeys(row.name for row in by_share)
        ],
    )
