"""Which diff two runs get. Values have options of their own; every other kind is in `KINDS`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from opscope.api.deferred import defined_in
from opscope.api.runs import kind_of, open_store
from opscope.errors import InputError
from opscope.report.diff_files import Out, write_answer
from opscope.report.text import command
from opscope.values.diff.search import Request

if TYPE_CHECKING:
    from opscope.report.page.cards import Section


class Finding(Protocol):
    @property
    def verdict(self) -> str: ...
    @property
    def culprit(self) -> str | None: ...
    def _section(self) -> "Section": ...


Found = TypeVar("Found", bound=Finding)


@dataclass(frozen=True)
class Differ(Generic[Found]):
    compare: Callable[[Path, Path, Request], Found]
    # The JSON answer and the lines of text, with at most so many rows.
    view: Callable[[Found, int | None], tuple[dict[str, Any], list[str]]]
    # The CSV, header first.
    table: Callable[[Found], Iterable[Iterable[object]]]

    def save(self, found: Found, out: Out) -> None:
        write_answer(out, lambda: self.view(found, None)[0], self.table(found), found._section)


@dataclass(frozen=True)
class Kind:
    one: str
    many: str
    home: str  # The module with its `DIFFER`, which is imported when it is needed.
    options: tuple[str, ...] = ()


KINDS = {
    "profile": Kind(
        "a profile, which holds times", "profiles", "profiles.diffing", ("only", "ignore")
    ),
    "rules": Kind("a run under rules", "runs under rules", "rules.diffing", ("only", "ignore")),
    "workload": Kind("a workload", "workloads", "workloads.diffing", ("only", "ignore")),
    "bench": Kind("a result of `opscope bench`", "benchmark results", "benches.diffing"),
}
_WITHOUT_DIFF = {"prediction": "a prediction", "plan": "a plan", "harm": "a ranking of GEMMs"}


def differ_for(reference: Path, candidate: Path, given: Mapping[str, object]) -> Differ[Any] | None:
    """Return how to compare the runs, or None if they hold values.

    `given` are the caller's options, each under the name that its user knows it by.
    """
    kinds = {run: kind_of(run) for run in (reference, candidate)}
    for run, name in kinds.items():
        if name in _WITHOUT_DIFF:
            raise InputError(
                f"{run} is {_WITHOUT_DIFF[name]}, which diff does not compare; "
                f"`{command('report', str(reference), str(candidate))}` shows both on one page"
            )
    kind, other = (KINDS.get(kinds[run]) for run in (reference, candidate))
    if kind != other:
        raise InputError(
            f"{reference} {_what(reference, kind)}, and {candidate} {_what(candidate, other)}; "
            "give two of one kind"
        )
    if kind is None:
        return None
    for option, value in given.items():
        if value and option.lstrip("-") not in kind.options:
            raise InputError(f"{option} is for values, and these are {kind.many}; leave it out")
    differ: Differ[Any] = defined_in(kind.home, "DIFFER")
    return differ


def _what(run: Path, kind: Kind | None) -> str:
    if kind is not None:
        return f"is {kind.one}"
    open_store(run, salvage=True)  # It may be no run at all.
    return "holds values"
