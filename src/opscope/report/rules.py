"""A run under rules, and what `--explain` found, as text."""

import re
from collections.abc import Iterable, Sequence

from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.precision.explanation import Explanation, LayerExplanation, Verdict
from opscope.precision.history import Series, Totals
from opscope.precision.rules.terms import GEMMS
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


def render_explanation(explanation: Explanation) -> list[str]:
    controlled = [layer for layer in explanation.layers if layer.is_controlled]
    rows = [(_name(layer), *(_cell(layer.gemms[gemm]) for gemm in GEMMS)) for layer in controlled]
    lines = [f"Recipe {explanation.recipe}; {counted(len(controlled), 'layer')} under control."]
    lines += ["", *table(("layer", *GEMMS), rows, left_columns=4)] if rows else []

    formats = dict.fromkeys(
        f"  {gemm}: {'; '.join(f'{name} {title}' for name, title in verdict.tensors.items())}"
        for layer in controlled
        for gemm, verdict in layer.gemms.items()
        if len(set(verdict.tensors.values()) - {"high precision", "fp32"})
    )
    lines += ["", "Formats, emulated:", *formats] if formats else []
    logs = _grouped((log, layer.path) for layer in explanation.layers for log in layer.logs)
    lines += ["", "Logged:", *logs] if logs else []
    beyond = _grouped(
        (gemm.reason, path_name(gemm.path) + (f"/{gemm.kernel}" if gemm.kernel else ""))
        for gemm in explanation.uncontrolled
    )
    lines += ["", "Not under control:", *beyond] if beyond else []
    lines += ["", *explanation.problems] if explanation.problems else []
    return [printable(line) for line in [*lines, ""]]


def _name(layer: LayerExplanation) -> str:
    path = path_name(layer.path)
    return path if layer.name == layer.path else f"{path} ({layer.name})"


def _cell(verdict: Verdict) -> str:
    places = ", ".join(verdict.decided_by)
    return f"{verdict.summary} ({places})" if places else verdict.summary


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Put each text above its layers, those that differ only in their number on one line."""
    groups: dict[str, dict[str, list[str]]] = {}
    for text, name in pairs:
        pattern = re.sub(r"(?<![^.])[0-9]+(?=\.)", "*", name)
        groups.setdefault(text, {}).setdefault(pattern, []).append(name or path_name(name))
    lines = []
    for text, patterns in groups.items():
        lines.append(f"  {text}")
        for names in patterns.values():
            between = f" ... {names[-1]} ({len(names)})" if len(names) > 2 else ""
            lines.append(f"    {names[0]}{between}" if between else f"    {', '.join(names)}")
    return lines
