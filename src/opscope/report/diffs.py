"""The result of a diff, and its one screen of text."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opscope.messages import counted, printable
from opscope.ops.identity import path_name
from opscope.report import text
from opscope.report.notebook import Displayed
from opscope.values.diff.outcome import Finding, Outcome, Row, Verdict

if TYPE_CHECKING:
    from opscope.report.page.cards import Section

_NAMES_SHOWN = 3
_NOTICES_SHOWN = 6


def _error(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2%}" if 0.001 <= value < 10 else f"{value if value > 1e-200 else 0:.2g}"


def _fixed(digits: int) -> Callable[[float | None], str]:
    return lambda value: "-" if value is None else f"{value:.{digits}f}"


def _short(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "own_error": ("own", _error),
    "bound": ("bound", _error),
    "inherited_error": ("given", _error),
    "error": ("total", _error),
    "cosine": ("cosine", _fixed(6)),
    "euclidean_distance": ("distance", _short),
    "max_absolute_error": ("max abs", _short),
    "max_relative_error": ("max rel", _short),
    "within_0_001": ("<0.001", _fixed(3)),
    "within_0_005": ("<0.005", _fixed(3)),
}


class Diff(Displayed):
    """A verdict, with the op at fault and the ranked table. Printing it shows them."""

    def __init__(
        self,
        outcome: Outcome,
        settle_with: str | None = None,
        reference: str | None = None,
        candidate: str | None = None,
    ) -> None:
        """The last two are the paths of the runs, where they are stored ones."""
        self._outcome, self._settle_with = outcome, settle_with
        self._reference, self._candidate = reference, candidate

    @property
    def verdict(self) -> Verdict:
        """ "identical", "rounding" or "fault"; "differs" where the data cannot tell."""
        return self._outcome.verdict

    @property
    def culprit(self) -> str | None:
        """The reference's path of the first op at fault, or None."""
        return self.finding.path if self.finding and self.verdict == "fault" else None

    @property
    def cause(self) -> str | None:
        """Why it differs, where the data shows it."""
        return self.finding.cause if self.finding else None

    @property
    def finding(self) -> Finding | None:
        """All that is known of the culprit or, under "differs", of the likeliest suspect."""
        return self._outcome.finding

    @functools.cached_property
    def rows(self) -> list[Row]:
        """The compared tensors, the most suspect first; at most 10,000."""
        return list(self._outcome.rows)

    @property
    def unmatched(self) -> dict[str, list[str]]:
        """The ops and tensors that only the "reference" or only the "candidate" has."""
        return self._outcome.unmatched

    @property
    def notices(self) -> list[str]:
        return self._outcome.notices

    def __repr__(self) -> str:
        return "\n".join(render_diff(self, limit=8))

    def _section(self) -> "Section":
        from opscope.report.sections.diffs import diff_section

        return diff_section(self._outcome, self._settle_with, self._reference, self._candidate)

    def _records(self) -> list[dict[str, Any]]:
        return list(map(vars, self.rows))


def focus_on(finding: Finding | None) -> list[str]:
    """Select the finding by the name that the candidate knows it under, if it has one."""
    if finding is None or finding.candidate_path is None:
        return []
    rest = finding.name.removeprefix(path_name(finding.path))
    return ["--only", path_name(finding.candidate_path) + rest]


def describe_diff(found: Diff, limit: int | None) -> dict[str, Any]:
    outcome = found._outcome
    return {
        "verdict": found.verdict,
        "culprit": found.culprit,
        "cause": found.cause,
        "finding": found.finding,
        "rerun": outcome.rerun,
        "precision": outcome.precision,
        "compared": outcome.compared,
        "differing": outcome.differing,
        "output_error": outcome.output_error,
        "rows": outcome.rows[:limit],
        "unmatched": found.unmatched,
        "notices": found.notices,
        "settle_with": found._settle_with,
    }


def render_diff(found: Diff, limit: int | None) -> list[str]:
    outcome = found._outcome
    lines = [headline(outcome), *(f"  {key:8}{said}" for key, said in details(outcome.finding))]
    # What an op was merely handed is in the table already, under the op that made it.
    rows = [row for row in outcome.rows[:limit] if row.status not in ("same", "inherited")]
    if rows:
        lines += ["", *_table(rows)]
    notes = [*_unmatched(outcome), *(f"Note: {note}." for note in outcome.notices[:_NOTICES_SHOWN])]
    if (more := len(outcome.notices) - _NOTICES_SHOWN) > 0:
        notes.append(f"Note: {more} more are in --json, or in `notices`.")
    if found._settle_with:
        notes.append(f"To settle it: {found._settle_with}")
    return [printable(line) for line in [*lines, *([""] if notes else []), *notes]]


def headline(outcome: Outcome) -> str:
    finding, count = outcome.finding, counted(outcome.compared, "tensor")
    moved = ""
    if outcome.output_error == math.inf:
        moved = " The output has NaN or Inf on one side."
    elif outcome.output_error is not None:
        moved = f" The output differs by {_error(outcome.output_error)}."
    if outcome.verdict == "identical":
        return f"identical: no difference in {count}."
    if outcome.verdict == "rounding":
        differing = f"{outcome.differing:,} of {count} differ"
        return f"rounding: {differing}, and {outcome.precision} explains them.{moved}"
    if finding is None:
        return "differs: the comparison is not to be trusted; see the note."
    name = finding.name + (f" ({finding.type})" if finding.type else "")
    if outcome.verdict == "fault":
        return f"fault: {name} is the first op at fault.{moved}"
    if finding.cause_kind in ("random", "optimiser"):
        return f"differs: the comparison means nothing from {name} on."
    return (
        f"differs: the data cannot tell a fault from rounding. The likeliest op is {name}.{moved}"
    )


def details(finding: Finding | None) -> Iterator[tuple[str, str]]:
    if finding is None:
        return
    where = [finding.kernel, finding.phase, f"round {finding.round}", f"rank {finding.rank}"]
    if finding.candidate_path not in (None, finding.path):
        where.append(f'"{finding.candidate_path}" in the candidate')
    yield "where", ", ".join(filter(None, where))
    if finding.source:
        yield "source", finding.source
    explained = "" if finding.bound is None else f"; rounding explains {_error(finding.bound)}"
    if finding.own_error is not None:
        yield "error", f"{_error(finding.own_error)} of its own, in {finding.tensor}{explained}"
    elif finding.error is not None:
        given = f"from {_error(finding.inherited_error)} in what it was given"
        yield "error", f"{_error(finding.error)} in {finding.tensor}, {given}{explained}"
    if finding.cause:
        yield "cause", finding.cause


def _table(rows: list[Row]) -> list[str]:
    shown = [name for name in _COLUMNS if any(getattr(row, name) is not None for row in rows)]
    if any(row.own_error is not None and row.tensor[:9] != "parameter" for row in rows):
        shown = [name for name in shown if name != "inherited_error"]
    header = ["op", "tensor", "status", *(_COLUMNS[name][0] for name in shown)]
    cells = [
        [
            row.name,
            row.tensor,
            row.status,
            *(_COLUMNS[name][1](getattr(row, name)) for name in shown),
        ]
        for row in rows
    ]
    return text.table(header, cells, left_columns=3)


def _unmatched(outcome: Outcome) -> Iterator[str]:
    for side, names in outcome.unmatched.items():
        if names:
            more = len(names) - _NAMES_SHOWN
            rest = f" and {more:,} more" if more > 0 else ""
            yield f"Unmatched in the {side}: {', '.join(names[:_NAMES_SHOWN])}{rest}."
