"""A search's trials: what each lost, against how fast it would run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from opscope.report.page.cards import Axis, Chart, Column, Row, Series, Table, Tone
from opscope.report.text import number
from opscope.report.tuning import render_trial
from opscope.tuning.outcome import SoFar, TrialSummary

_TONES: dict[str, Tone] = {"passes": "good", "fails": "bad", "turned down": "warn"}
# Losses that differ by more than this factor are drawn on a log scale.
_WIDE = 100


def trials_chart(search: SoFar, speed_up: float | None) -> Chart:
    """`speed_up` is that measured of the chosen plan. With none, the trials' times are drawn."""
    x_axis, x_of, note = _speed_scale(search.trials, speed_up)
    goal = search.goal.max_loss
    losses = [trial.measured.loss for trial in search.trials]
    drawn = [loss for loss in (*losses, goal) if math.isfinite(loss)]
    is_log = min(drawn, default=0) > 0 and max(drawn) > _WIDE * min(drawn)
    series = list(_points(search, x_of))
    if x_axis.unit == "ratio" and not is_log:
        series.append(Series("FP32", [1], [0], "points", tone="muted"))
    if math.isfinite(goal):
        xs = [x for each in series for x in each.x if isinstance(x, float | int)]
        ends = [min(xs, default=0) * 0.97, max(xs, default=1) * 1.03]
        series.append(Series("goal", ends, [goal, goal], "guide"))
    if lost := sum(not math.isfinite(loss) for loss in losses):
        note += f" {lost} of the trials gave no finite score, and have no point."
    return Chart(
        title="Accuracy against speed",
        note=f"A point is a trial, on the search's rows; the goal is to be under the line. {note}",
        x=x_axis,
        y=Axis(f"loss ({search.metric})", "share" if search.goal.relative else "number", is_log),
        series=series,
    )


def _speed_scale(
    trials: Sequence[TrialSummary], speed_up: float | None
) -> tuple[Axis, Callable[[float], float], str]:
    chosen_ns = next((trial.predicted_time_ns for trial in trials if trial.is_chosen), None)
    if chosen_ns and speed_up:
        note = (
            "The chosen plan's speed is measured; the others' is predicted from their ops' times."
        )
        return Axis("speed-up over FP32", "ratio"), lambda ns: speed_up * chosen_ns / ns, note
    return Axis("time on one thread", "ns"), float, "Its time is predicted from its ops' times."


def _verdict(trial: TrialSummary) -> str:
    return "turned down" if trial.was_rejected else "passes" if trial.passed else "fails"


def _points(search: SoFar, x_of: Callable[[float], float]) -> Iterator[Series]:
    groups = defaultdict(list)
    for position, trial in enumerate(search.trials, 1):
        tip = f"{render_trial(position, trial, search.goal)}\nscore {number(trial.measured.score)}"
        x = x_of(trial.predicted_time_ns) if trial.predicted_time_ns else None
        groups["chosen" if trial.is_chosen else _verdict(trial)].append(
            (x, trial.measured.loss, tip)
        )
    # The chosen one comes last, so that nothing hides it.
    for label in filter(groups.__contains__, (*_TONES, "chosen")):
        xs, losses, tips = zip(*groups[label], strict=True)
        mark: Literal["star", "points"] = "star" if label == "chosen" else "points"
        yield Series(label, xs, losses, mark, tips=tips, tone=_TONES.get(label, "accent"))


def trials_table(search: SoFar) -> Table:
    def row(position: int, trial: TrialSummary) -> Row:
        ops = ", ".join(f"{count} {precision}" for precision, count in trial.ops.items())
        verdict, found = _verdict(trial) + ", chosen" * trial.is_chosen, trial.measured
        cells = f"trial {position}", verdict, ops, found.score, found.loss, found.rows
        return Row([*cells, trial.predicted_time_ns], tone="good" if trial.is_chosen else None)

    return Table(
        title="Trials",
        note="A trial is scored on the search's rows, and stops early if it clearly fails. "
        "One that is turned down passed on those, but not with the held-out rows.",
        columns=[
            *(Column(title, "text") for title in ("trial", "verdict", "ops")),
            Column(search.metric),
            Column("loss", "share" if search.goal.relative else "number"),
            Column("rows", "count"),
            Column("predicted time", "ns", "On one thread, from its ops' times", has_bars=True),
        ],
        rows=[row(*numbered) for numbered in enumerate(search.trials, 1)],
    )
