"""Grade the arms' answers, and print them as Markdown tables."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fault_arms import Answer
from fault_corpus import Case

SLIGHT_SHIFT = 0.03


@dataclass(frozen=True)
class Result:
    arm: str
    case: Case
    answer: Answer

    @property
    def grade(self) -> str:
        verdict = self.answer.verdict
        if verdict in ("identical", "rounding"):
            return "right" if self.case.clean else "unnoticed"
        if verdict == "differs":
            return "undecided"
        found = verdict == "fault" and self.answer.culprit == self.case.culprit
        return "right" if found and not self.case.clean else "wrong"


def print_table(header: list[str], rows: Iterable[list[object]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|")


def right_of(results: list[Result]) -> str:
    return f"{sum(result.grade == 'right' for result in results)}/{len(results)}"


def totals_of(results: list[Result]) -> list[object]:
    faults = [result for result in results if not result.case.clean]
    grades = Counter(result.grade for result in faults)
    clean = Counter(result.grade for result in results if result.case.clean)
    alarms = f"{clean.total() - clean['right']}/{clean.total()}"
    return [
        right_of(faults) + (f" ({grades['right'] / len(faults):.1%})" if faults else ""),
        *(grades[grade] for grade in ("undecided", "wrong", "unnoticed")),
        sum(result.case.culprit in result.answer.suspects for result in faults),
        alarms + (f" ({clean['undecided']} undecided)" if clean["undecided"] else ""),
        f"{statistics.mean(result.answer.seconds for result in results):.2f}",
    ]


def print_groups(
    title: str, by_arm: dict[str, list[Result]], group_of: Callable[[Case], str]
) -> None:
    groups: dict[str, dict[str, list[Result]]] = {}
    for arm, results in by_arm.items():
        for result in results:
            if not result.case.clean:
                arms = groups.setdefault(group_of(result.case), {name: [] for name in by_arm})
                arms[arm].append(result)
    if groups:
        rows = ([group, *map(right_of, arms.values())] for group, arms in groups.items())
        print_table([title, *by_arm], rows)


def size_of(case: Case) -> str:
    return f"{'under' if case.shift < SLIGHT_SHIFT else 'at least'} {SLIGHT_SHIFT:.0%}"


def describe(case: Case) -> list[object]:
    place = ["", ""] if case.clean else [case.culprit, f"{case.shift:.1%}"]
    return [case.model, case.name, case.dtype, *place]


CASE_HEADER = ["Model", "Case", "Dtype", "Planted in", "Moved by"]


def print_results(results: list[Result]) -> None:
    """The misses come first, so that the totals are what stays on the screen."""
    by_arm: dict[str, list[Result]] = {}
    for result in results:
        by_arm.setdefault(result.arm, []).append(result)
    misses = [
        [arm, *describe(result.case), result.answer.verdict, result.answer.culprit or ""]
        for arm in by_arm
        for result in by_arm[arm]
        if result.grade != "right"
    ]
    if misses:
        print_table(["Missed by", *CASE_HEADER, "Verdict", "Blamed"], misses)
    print_groups("Kind", by_arm, lambda case: case.kind)
    print_groups("Model", by_arm, lambda case: case.model)
    print_groups("Dtype", by_arm, lambda case: case.dtype)
    print_groups("Moved by", by_arm, size_of)
    grades = ["Right", "Undecided", "Wrong", "Unnoticed", "Among those named"]
    print_table(
        ["Arm", *grades, "False alarms", "Seconds each"],
        ([arm, *totals_of(by_arm[arm])] for arm in by_arm),
    )
