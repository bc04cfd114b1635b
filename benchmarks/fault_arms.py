"""What an arm is, and opscope's. opscope is imported late: msprobe's Python has none."""

import dataclasses
import itertools
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fault_corpus import Bench, Case
from fault_models import inputs_of
from torch import nn


@dataclass(frozen=True)
class Answer:
    verdict: str
    culprit: str | None = None
    suspects: tuple[str, ...] = ()  # Every module that the tool pointed at, however faintly.
    seconds: float = 0.0


Judge = Callable[[nn.Module, Case], Answer]
Arm = Callable[[Bench, Path], Judge]


def answers(arm: Arm, bench: Bench, cases: Iterable[Case]) -> Iterator[Answer]:
    """The time is that of running the candidate and comparing it; loading is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        judge = arm(bench, Path(scratch))
        for case in cases:
            with bench.candidate(case) as candidate:
                start = time.perf_counter()
                try:
                    answer = judge(candidate, case)
                except Exception:  # A tool's crash is a miss, and no reason to lose the rest.
                    traceback.print_exc()
                    answer = Answer("crashed")
                seconds = time.perf_counter() - start
            yield dataclasses.replace(answer, seconds=seconds)


def answer_of(verdict: str, culprit: str | None) -> Answer:
    return Answer(str(verdict), culprit, () if culprit is None else (culprit,))


def opscope_live(bench: Bench, scratch: Path) -> Judge:
    import opscope

    def judge(candidate: nn.Module, case: Case) -> Answer:
        def run(model: nn.Module) -> object:
            return bench.run(model, case.threads if model is candidate else 1)

        inputs = inputs_of(bench.name) if case.threads == 1 else run
        found = opscope.compare(bench.reference, candidate, inputs=inputs)
        return answer_of(found.verdict, found.culprit)

    return judge


def opscope_stored(bench: Bench, scratch: Path, **settings: str) -> Judge:
    import opscope

    with opscope.dump(bench.reference, scratch / "reference", **settings) as reference:
        bench.run(bench.reference)
    folders = (scratch / str(number) for number in itertools.count())

    def judge(candidate: nn.Module, case: Case) -> Answer:
        with opscope.dump(candidate, next(folders), **settings) as run:
            bench.run(candidate, case.threads)
        found = opscope.diff(reference, run)
        answer = answer_of(found.verdict, found.culprit)
        shutil.rmtree(run)
        return answer

    return judge


OURS: dict[str, Arm] = {
    "compare": opscope_live,
    "statistics": opscope_stored,
    "kernels": partial(opscope_stored, task="tensor", depth="kernel"),
}
