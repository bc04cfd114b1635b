"""A tuning's outcome as text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opscope.messages import counted, printable, size_text
from opscope.ops.identity import path_name
from opscope.report.text import duration, number, table
from opscope.tuning.evidence import Measured
from opscope.tuning.goal import Goal
from opscope.tuning.outcome import OpTable, Outcome, Share, Speed, TrialSummary
from opscope.tuning.space import label_of

_KERNELS_SHOWN, _PATHS_SHOWN = 6, 2
_VERDICTS = {
    "confirmed": "Confirmed",
    "inconclusive": "Neither confirmed nor contradicted",
    "contradicted": "Contradicted",
}


def render_outcome(outcome: Outcome) -> list[str]:
    lines = [headline(outcome), *_measured(outcome), *evidence_lines(outcome)]
    lines += [*search_lines(outcome), "", *_what_ran(outcome), *exceptions(outcome)]
    if outcome.op_table is not None:
        lines += ["", *_op_table(outcome.op_table)]
        if outcome.speed.was_busy:
            lines.append("These op times include waits for a core, as the machine was busy.")
    return [printable(line) for line in lines]


def render_trial(number: int, trial: TrialSummary, goal: Goal) -> str:
    ops = ", ".join(f"{count} {precision}" for precision, count in trial.ops.items())
    rows = f" on {counted(trial.measured.rows, 'row')}" if trial.measured.rows else ""
    verdict = "passes" if trial.passed else "fails"
    return f"trial {number} ({ops}) {verdict}: loss {loss_text(trial.measured.loss, goal)}{rows}"


def loss_text(loss: float, goal: Goal) -> str:
    return f"{loss * 100 + 0:.3g}%" if goal.relative else f"{loss + 0:.3g}"


def headline(outcome: Outcome) -> str:
    speed, goal, overall = outcome.speed, outcome.goal, outcome.evidence.overall
    is_untouched = all(op.choice.precision == "fp32" for op in outcome.ops)
    verdict = "Goal met, with every op in FP32" if is_untouched else "Goal met"
    if not outcome.met_goal:
        verdict = "Goal missed; this is the closest plan" if outcome.trials else "Goal missed"
    allowed = "any" if goal.max_loss == math.inf else loss_text(goal.max_loss, goal)
    return (
        f"{verdict}: {speed.speed_up:.1f}x the speed of FP32, with a loss of "
        f"{loss_text(overall.loss, goal)} ({allowed} allowed)"
    )


def what_was_timed(speed: Speed) -> str:
    clock = (
        "CPU time, as the machine was busy" if speed.was_busy else counted(speed.threads, "thread")
    )
    return f"{speed.workload} ({clock})"


def _measured(outcome: Outcome) -> Iterator[str]:
    speed, overall = outcome.speed, outcome.evidence.overall
    yield f"{outcome.name}, on {outcome.data}; measured:"
    rows = [
        [outcome.metric, number(overall.baseline), number(overall.score)],
        [what_was_timed(speed), duration(speed.before_ns), duration(speed.after_ns)],
        ["size", size_text(outcome.fp32_bytes), size_text(outcome.tuned_bytes)],
    ]
    yield from ["", *table(["", "FP32", "tuned"], rows, 1), ""]


def _details(measured: Measured, goal: Goal) -> str:
    text = f"loss {loss_text(measured.loss, goal)}"
    if measured.interval is not None:
        text += f" (95%: {' to '.join(loss_text(end, goal) for end in measured.interval)})"
    if measured.predictions:
        text += f", {measured.flips:,} of {counted(measured.predictions, 'prediction')} flipped"
    return text


def evidence_lines(outcome: Outcome) -> Iterator[str]:
    evidence, goal = outcome.evidence, outcome.goal
    if evidence.overall.rows is None:
        yield (
            "Given only evaluate(), opscope could not count flipped predictions, give a confidence "
            "interval or confirm on unused rows; pass data= for those."
        )
        return
    yield f"On all {counted(evidence.overall.rows, 'row')}: {_details(evidence.overall, goal)}."
    if evidence.margin:
        yield f"As they are a sample, a margin of {loss_text(evidence.margin, goal)} was added."
    if evidence.held_out is None or evidence.verdict is None:
        yield "There are too few rows or batches to hold any out, so this is not confirmed."
        return
    rows = counted(evidence.held_out.rows or 0, "held-out row")
    yield f"{_VERDICTS[evidence.verdict]} on {rows}: {_details(evidence.held_out, goal)}."
    if rejected := sum(trial.was_rejected for trial in outcome.trials):
        yield f"They turned down {counted(rejected, 'plan')} first, so had a part in the choice."


def search_lines(outcome: Outcome) -> Iterator[str]:
    if outcome.trials:
        resumed = f", {outcome.resumed_trials} of them resumed" if outcome.resumed_trials else ""
        yield f"{counted(len(outcome.trials), 'trial')}{resumed}; {outcome.seconds:.0f} s in all."
    if outcome.stopped_by:
        yield f"The budget of {outcome.stopped_by} ended the search; a better plan may exist."
    yield from (f"Note: {note}." for note in outcome.notes)


def _what_ran(outcome: Outcome) -> Iterator[str]:
    groups = defaultdict(list)
    for op in outcome.ops:
        groups[op.kind, label_of(op.choice), op.backend].append(op.parameters)
    total = sum(op.parameters for op in outcome.ops)
    rows = [
        [*key, str(len(sizes)), f"{sum(sizes) / total:.1%}"]
        for key, sizes in sorted(groups.items(), key=lambda group: -sum(group[1]))
    ]
    if rows:
        yield from table(["op", "runs in", "kernel", "count", "of weights"], rows, 3)
    else:
        yield "The model has no linear layer, convolution or embedding to quantise."


def exceptions(outcome: Outcome) -> Iterator[str]:
    """Say what stayed in FP32 or was not fused, and why."""
    reasons = [*((op.path, op.reason) for op in outcome.ops), *outcome.skipped.items()]
    yield from _by_reason("In FP32", reasons)
    if outcome.blocks:
        fused = sum(block.fused for block in outcome.blocks)
        yield f"{fused} of {counted(len(outcome.blocks), 'block')} fused into one native call each."
        yield from _by_reason(
            "Not fused", ((b.path, b.reason) for b in outcome.blocks if not b.fused)
        )


def _by_reason(title: str, reasons: Iterable[tuple[str, str | None]]) -> Iterator[str]:
    paths = defaultdict(list)
    for path, reason in reasons:
        if reason:
            paths[reason].append(path_name(path))
    for reason, found in paths.items():
        more = f" and {len(found) - _PATHS_SHOWN} more" if found[_PATHS_SHOWN:] else ""
        yield f"{title}: {', '.join(found[:_PATHS_SHOWN])}{more}: {reason}."


def _op_table(found: OpTable) -> Iterator[str]:
    def side(title: str, shares: Sequence[Share]) -> list[str]:
        rows = [
            [row.name, duration(row.self_ns), f"{row.share:.1%}", f"{row.calls:,.0f}"]
            for row in shares[:_KERNELS_SHOWN]
        ]
        return table([title, "self time", "share", "calls"], rows, 1)

    yield from side("before", found.before)
    yield ""
    yield from side("after", found.after)
    yield ""
    rows = [
        [
            change.kind,
            duration(change.before_ns),
            duration(change.after_ns),
            f"{change.before_ns / change.after_ns:.1f}x" if change.after_ns else "fused away",
        ]
        for change in found.kinds
    ]
    yield from table(["kind", "before", "after", "speed-up"], rows, 1)
