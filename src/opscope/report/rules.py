"""A run under rules, as text."""

from collections.abc import Sequence

from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.precision.history import Series, Totals
from opscope.report.text import number, short_path, table


def render_totals(totals: Totals) -> list[str]:
    lines = [headline(totals)]
    if not totals.steps and not totals.layers:
        return [printable(lines[0])]
    lines.append(f"{counted(totals.rows, 'value')} logged in {short_path(totals.folder)}")
    for title, folder in (("TensorBoard", totals.tensorboard), ("Tensors", totals.tensor_dumps)):
        lines += [f"{title}: {short_path(folder)}"] if folder else []
    return [printable(line) for line in [*lines, *map(remark_on, totals.remarkable)]]


def headline(totals: Totals) -> str:
    if not totals.steps and not totals.layers:
        return f"No model ran, so {short_path(totals.folder)} is empty."
    how = (
        "some GEMMs emulated in low precision" if totals.gemms == "emulated" else "no GEMM changed"
    )
    return (
        f"{counted(totals.steps, 'step')} of {counted(totals.layers, 'linear layer')}, "
        f"recipe {totals.recipe}: {how}."
    )


def remark_on(series: Series) -> str:
    subject = f"{path_name(series.path)}: the {series.tensor}'s {series.stat}"
    if series.first_non_finite_step is not None:
        return f"{subject} stopped being finite at step {series.first_non_finite_step}"
    return f"{subject} reached {number(series.max)}"


def render_series(series: Sequence[Series], limit: int | None) -> list[str]:
    header = ("layer", "tensor", "statistic", "steps", "first", "last", "min", "max")
    rows = [
        (
            path_name(s.path) + ("" if s.rank is None else f"@rank={s.rank}"),
            s.tensor,
            s.stat,
            str(s.steps),
            *map(number, (s.first, s.last, s.min, s.max)),
        )
        for s in series[:limit]
    ]
    more = len(series) - len(rows)
    rest = [f"{more:,} more; narrow them with --only, or give --limit 0"] if more else []
    return [*table(header, rows, left_columns=3), *rest]
