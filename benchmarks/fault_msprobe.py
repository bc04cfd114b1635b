"""msprobe's arms, in a process of their own: it patches torch for good.

Both models are dumped at level L0, and `msprobe compare` writes its table. The scoring:

- Its error about differing dtypes is ignored, since that flags every row of a bf16 candidate. A
  row's other messages still count, and a row left unmatched counts as a warning although it passes.
- It is right if the faulty module is the first with an error or a warning, or else the first with
  an error. Modules are in the order in which they finish, so a child comes before its parents.
- A clean pair is a false alarm only if it has an error. Warnings there are forgiven.
"""

import csv
import dataclasses
import functools
import json
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from fault_arms import Answer, Judge, answers
from fault_corpus import Bench, Case
from torch import nn

PEERS = {"msprobe-statistics": "statistics", "msprobe-tensor": "tensor"}
ROW_NAME = re.compile(r"Module\.(?:(.*)\.)?\w+\.forward\.\d+\.")
MESSAGE = re.compile(r"(error|warning): (?!The dtype of)")


@functools.cache
def debugger_for(task: str, folder: Path) -> Any:
    from msprobe.pytorch import PrecisionDebugger

    return PrecisionDebugger(task=task, level="L0", dump_path=str(folder))


def dump(task: str, folder: Path, model: nn.Module, forward: Callable[[], object]) -> Path:
    """Record one step under `folder`, and return its dump.json."""
    earlier = set(folder.glob("step*"))
    debugger = debugger_for(task, folder)
    debugger.start(model)
    try:
        forward()
    finally:
        debugger.stop()
        debugger.step()
    (step,) = set(folder.glob("step*")) - earlier
    return next(step.glob("*/dump.json"))


def compare(reference: Path, candidate: Path, out: Path) -> list[dict[str, str]]:
    """The command's own entry point, which spares it several seconds of imports each time."""
    from msprobe.msprobe import main

    command = ["msprobe", "compare", "-gp", reference, "-tp", candidate, "-o", out]
    with mock.patch.object(sys, "argv", [str(word) for word in command]):
        main()
    with next(out.glob("compare_result*.csv")).open(encoding="utf-8-sig") as table:
        return list(csv.DictReader(table))


def levels_of(row: dict[str, str]) -> set[str]:
    unmatched = {"warning"} if row["Bench Name"] == "N/A" else set()
    return unmatched.union(MESSAGE.findall(row["Err_message"]))


def flagged(rows: list[dict[str, str]], levels: set[str]) -> list[str]:
    """Module paths, in the table's order, which is that in which the modules finish."""
    names = (ROW_NAME.match(row["NPU Name"]) for row in rows if levels & levels_of(row))
    return list(dict.fromkeys(name[1] or "" for name in names if name))


def score(rows: list[dict[str, str]], case: Case) -> Answer:
    errors = flagged(rows, {"error"})
    suspects = errors if case.clean else flagged(rows, {"error", "warning"})
    if not suspects:
        return Answer("rounding")
    culprit = case.culprit if errors[:1] == [case.culprit] else suspects[0]
    return Answer("fault", culprit, tuple(suspects))


def msprobe_arm(task: str, bench: Bench, scratch: Path) -> Judge:
    reference = dump(task, scratch, bench.reference, lambda: bench.run(bench.reference))

    def judge(candidate: nn.Module, case: Case) -> Answer:
        run = dump(task, scratch, candidate, lambda: bench.run(candidate, case.threads))
        rows = compare(reference, run, run.parent / "result")
        shutil.rmtree(run.parent.parent)
        return score(rows, case)

    return judge


def main() -> None:
    """Read one model's cases from stdin, and write a line of JSON for each to a file."""
    torch.set_num_threads(1)
    cases = [Case(**fields) for fields in json.load(sys.stdin)]
    arm = functools.partial(msprobe_arm, PEERS[sys.argv[1]])
    with Path(sys.argv[2]).open("w") as out:
        for answer in answers(arm, Bench(cases[0].model), cases):
            print(json.dumps(dataclasses.asdict(answer)), file=out, flush=True)


if __name__ == "__main__":
    main()
