"""Where a NaN came from, for the terminal."""

import re
from typing import Any

from opscope.messages import counted, printable
from opscope.ops.identity import place_name
from opscope.report import text
from opscope.values.nan.origin import OUTSIDE, Origin
from opscope.values.nan.outcome import Outcome

_MAX_TENSORS = 8
_HEADLINES = {
    "computed": "{value} was first made by {name}",
    "data": "{value} was already in the data{named} when it reached {name}",
    "parameter": "{value} was already in the parameter{named} when {name} used it",
    "buffer": "{value} was already in the buffer{named} when {name} used it",
    "gradient": "{value} was already in the gradient of{named} when {name} used it",
    "received": "{value} came out of a collective, into {name}",
    "uninitialised": "{value} came from torch.empty memory that no kernel had filled, into {name}",
    "unseen": "{value} was already in an input of {name}",
}
_UNSEEN = "NumPy, an extension or compiled code"
_HINTS = {
    "received": "No rank made it before that; the reduction itself may have overflowed",
    "uninitialised": "It was never initialised, or was written by " + _UNSEEN,
    "unseen": "No kernel was seen to make it; look at " + _UNSEEN,
}


def render_outcome(outcome: Outcome) -> list[str]:
    origin, where = outcome.origin, text.short_path(outcome.folder)
    if origin is None:
        ranks = f" on {outcome.ranks} ranks" if outcome.ranks > 1 else ""
        if outcome.is_complete:
            return [f"No NaN or Inf in {counted(outcome.rounds, 'round')}{ranks}."]
        return [printable(f"No NaN or Inf so far, but {where} was not watched to its end.")]

    lines = render_origin(origin)
    if outcome.others:
        more = f", and {len(outcome.others) - 1:,} more" if len(outcome.others) > 1 else ""
        lines.append(printable(f"  Other ranks: {outcome.others[0]}{more}"))
    lines += _tensors(origin) + _growth(outcome, origin)
    if origin.tensors:
        lines += ["", printable(f"Its inputs: {loading_code(origin, where)}")]
        lines.append(text.next_command("show", where, "--only", origin.name))
    return lines


def render_origin(origin: Origin) -> list[str]:
    named = f' "{origin.tensor}"' if origin.tensor else ""
    headline = _HEADLINES.get(origin.cause, _HEADLINES["unseen"])
    is_outside = origin.path == OUTSIDE and origin.phase == "forward"
    place = "outside the model" if is_outside else origin.phase
    details = [f"{place}, round {origin.round}, rank {origin.rank}"]
    if origin.source:
        what = f"the gradient of {origin.forward_kernel} " if origin.forward_kernel else ""
        through = f", through {origin.torch_source}" if origin.torch_source else ""
        details.append(f"{what}at {origin.source}{through}")
    if origin.arguments and origin.kernel:
        details.append(", ".join(f"{k}={v}" for k, v in origin.arguments.items())[:200])
    if origin.kernel is None:
        details.append(f"{place_name(origin.path, None)} is compiled; run it eagerly to see inside")
    if origin.came_from:
        details.append(f"Its input's NaN or Inf was first seen in {_mention(origin.came_from)}")
    if origin.surfaced_in:
        details.append(f"It did harm in {_mention(origin.surfaced_in)}")
    if origin.cause in _HINTS:
        details.append(_HINTS[origin.cause])
    first = headline.format(value=origin.value, name=origin.name, named=named)
    return [printable(line) for line in (first, *(f"  {detail}" for detail in details))]


def _mention(other: dict[str, Any]) -> str:
    return f"{other['name']} at {other['source']}" if other["source"] else str(other["name"])


def tensor_label(row: dict[str, Any]) -> str:
    remarks = ", ".join(filter(None, (row["owner"], row["note"])))
    words = (row["role"], str(row["index"]), row["argument"], remarks and f"({remarks})")
    return " ".join(filter(None, words))


def _tensors(origin: Origin) -> list[str]:
    # Of very many, those with NaN or Inf matter most.
    worst = sorted(origin.tensors, key=lambda row: not (row["nan_count"] or row["inf_count"]))
    rows = [
        [
            tensor_label(row),
            text.shape(row["shape"]),
            row["dtype"],
            *(text.number(row[name]) for name in ("min", "max")),
            text.non_finite(row["nan_count"], row["inf_count"]),
        ]
        for row in origin.tensors
        if row in worst[:_MAX_TENSORS]
    ]
    header = ["tensor", "shape", "dtype", "min", "max", "NaN/Inf"]
    return ["", *text.table(header, rows, left_columns=3)] if rows else []


def _growth(outcome: Outcome, origin: Origin) -> list[str]:
    if len(outcome.growth_rounds) < 2 or not outcome.growth:
        return []
    own, rows = re.sub(r"@(round|rank)=\d+", "", origin.name), []
    for trend in outcome.growth:
        cells = ["-" if peak is None else f"{peak:.3g}" for peak in trend.peaks]
        if (trend.op, trend.role) == (own, "output"):
            cells[-1] = origin.value
        rows.append([f"its {trend.role}s" if trend.op == own else trend.op, *cells])
    header = ["largest magnitude, by round", *map(str, outcome.growth_rounds)]
    return ["", *text.table(header, rows, left_columns=1)]


def loading_code(origin: Origin, where: str) -> str:
    saved = (row for row in origin.tensors if row["role"] == "input" and not row["note"])
    index = next((row["index"] for row in saved), 0)
    defaults = {"index": 0, "kernel": None, "phase": "forward", "round": 0, "call": 0, "rank": 0}
    keys = origin.op._asdict() | {"index": index}
    given = "".join(f", {k}={keys[k]!r}" for k, default in defaults.items() if keys[k] != default)
    return f"opscope.load_run({where!r}).tensor({origin.path!r}, 'input'{given})"
