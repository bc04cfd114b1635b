"""Plant faults in real models, and count how often opscope and msprobe name the right module."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import fault_msprobe
import torch
from fault_arms import OURS, Answer, answers
from fault_corpus import FAULT_DTYPES, Bench, Case, clean_pairs, draw_faults
from fault_models import MODELS
from fault_msprobe import PEERS
from fault_recipes import KINDS
from fault_tables import CASE_HEADER, Result, describe, print_results, print_table

from opscope.store.manifest import describe_hardware


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides where the faults go")
    parser.add_argument("--peers", help="a Python that has requirements-peers.txt installed")
    parser.add_argument(
        "--arms",
        nargs="+",
        choices=[*OURS, *PEERS],
        help="by default compare and statistics, and with --peers msprobe-statistics",
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    kinds = [*KINDS, "clean"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument(
        "--dtypes", nargs="+", choices=FAULT_DTYPES, default=FAULT_DTYPES, help="of the faults"
    )
    parser.add_argument("--only", default="", help="run the cases whose name has this in it")
    parser.add_argument("--list", action="store_true", help="print the cases, and run no arm")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every answer here")
    options = parser.parse_args()
    usual = ["compare", "statistics", *(["msprobe-statistics"] if options.peers else [])]
    options.arms = options.arms or usual
    if not options.peers and set(options.arms) & set(PEERS):
        parser.error("msprobe's arms need --peers")
    return options


def cases_of(bench: Bench, options: argparse.Namespace) -> list[Case]:
    faults = draw_faults(bench, options.seed, options.kinds)
    cases = [case for case in faults if case.dtype in options.dtypes]
    if "clean" in options.kinds:
        cases += clean_pairs(bench.name)  # Last, so that a fault left in place would show.
    return [case for case in cases if options.only in case.name]


def peer_answers(python: str, arm: str, cases: list[Case]) -> list[Answer]:
    with tempfile.NamedTemporaryFile("r") as out:
        done = subprocess.run(
            [python, fault_msprobe.__file__, arm, out.name],
            input=json.dumps([dataclasses.asdict(case) for case in cases]),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{arm} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
        found = [Answer(**json.loads(line)) for line in out]
    if any(answer.verdict == "crashed" for answer in found):
        print(done.stderr[done.stderr.find("Traceback") :][:4000], file=sys.stderr)
    return found


def run_arm(arm: str, bench: Bench, cases: list[Case], peers: str) -> list[Result]:
    print(f"{bench.name}: {len(cases)} cases for {arm}", file=sys.stderr)
    found: Iterable[Answer] = (
        answers(OURS[arm], bench, cases) if arm in OURS else peer_answers(peers, arm, cases)
    )
    return [Result(arm, case, answer) for case, answer in zip(cases, found, strict=True)]


def save(results: list[Result], seed: int, file: Path) -> None:
    rows = [{**dataclasses.asdict(result), "grade": result.grade} for result in results]
    record = {"seed": seed, "hardware": describe_hardware(), "results": rows}
    file.write_text(json.dumps(record, indent=1))


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)
    corpus: list[Case] = []
    results: list[Result] = []
    for name in options.models:
        bench = Bench(name)
        cases = cases_of(bench, options)
        corpus += cases
        if options.list or not cases:
            continue
        for arm in options.arms:
            results += run_arm(arm, bench, cases, options.peers)
            if options.json:  # As it goes, so that an interrupted run leaves something.
                save(results, options.seed, options.json)
    if not corpus:
        sys.exit("These options leave no case; --list alone prints them all.")

    faults = {(case.model, case.name) for case in corpus if not case.clean}
    clean = sum(case.clean for case in corpus)
    print(describe_hardware())
    print(
        f"Seed {options.seed}: {len(faults)} faults, planted {len(corpus) - clean} times, "
        f"and {clean} clean pairs"
    )
    if options.list:
        print_table(CASE_HEADER, map(describe, corpus))
    else:
        print_results(results)


if __name__ == "__main__":
    main()
