"""From the start of profiling to a printed table, and whether the table's times are true."""

import argparse
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import profile_torch_work as works
import torch

import opscope
from opscope.api.profiles.views import view_of
from opscope.store.run import RunFolder
from opscope.timing.choice import Wanted

TOKENS = 32
LONG_NS = 100_000


def table_by_opscope(work: works.Work, run: works.Round) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        with opscope.profile(work.model, Path(scratch, "run")) as folder:
            for _ in range(TOKENS):
                run()
        return "\n".join(view_of(RunFolder(folder), Wanted(), None, None).lines)


def table_by_torch(work: works.Work, run: works.Round) -> str:
    with works.with_torch_profiler(work.model) as profile:
        for _ in range(TOKENS):
            run()
    return profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=20)


def time_to_table(pairs: int) -> None:
    work = works.decode()
    seconds = defaultdict(list)
    for _ in range(pairs):
        for make_table in (table_by_opscope, table_by_torch):
            run = work.prepare()
            start = time.perf_counter()
            make_table(work, run)
            seconds[make_table].append(time.perf_counter() - start)
    ours, theirs = seconds.values()
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    print(
        f"{work.title}, {TOKENS} tokens, to a table: opscope {statistics.median(ours):.1f} s, "
        f"torch.profiler {statistics.median(theirs):.1f} s; {ratio:.1f}x sooner"
    )


def kernels_by_opscope(work: works.Work, run: works.Round) -> dict[str, list[int]]:
    """Return the durations of each kind of kernel in a second round, which is `run`."""
    with tempfile.TemporaryDirectory() as scratch:
        with opscope.profile(work.model, Path(scratch, "run")) as folder:
            work.prepare()()
            run()
        spans = opscope.load_run(folder).table("spans").to_pylist()
    found = defaultdict(list)
    for span in spans:
        if span["round"] == 1 and span["kernel"]:
            found[span["kernel"]].append(span["end_ns"] - span["start_ns"])
    return found


def totals_by_torch(profile: torch.profiler.profile, kinds: set[str]) -> Counter[str]:
    """torch also lists the ops that a kernel calls; only the outermost of these kinds count."""
    totals: Counter[str] = Counter()
    waiting = [event for event in profile.events() if event.cpu_parent is None]
    while waiting:
        event = waiting.pop()
        if (kind := event.name.replace("::", ".")) not in kinds:
            waiting += event.cpu_children
            continue
        # Under a dispatch mode it lists a kernel twice: around the mode, and within it.
        inner = (e for child in event.cpu_children for e in (child, *child.cpu_children))
        totals[kind] += next((e for e in inner if e.name == event.name), event).cpu_time_total * 1e3
    return totals


def truth(work: works.Work, pairs: int) -> None:
    """Compare on the same round, where noise cancels, and with torch alone on the next one."""
    profiles = []

    def run_under_torch() -> None:
        run = work.prepare()
        with works.with_torch_profiler(work.model) as profile:
            run()
        profiles.append(profile)

    rows = defaultdict(list)
    for _ in range(pairs):
        ours = kernels_by_opscope(work, run_under_torch)
        run_under_torch()
        alone, same = (totals_by_torch(profiles.pop(), set(ours)) for _ in range(2))
        for kind, durations in ours.items():
            if same[kind] and alone[kind] > LONG_NS * len(durations):
                total_ns = sum(durations)
                rows[kind].append((total_ns / 1e6, total_ns / same[kind], total_ns / alone[kind]))
    print(f"\n{work.title}: opscope over torch.profiler, for ops over {LONG_NS // 1000} us\n")
    print("| Kind | ms a round | Same round | Next round |\n|---|---|---|---|")
    for kind, found in rows.items():
        if 2 * len(found) > pairs:
            medians = (f"{statistics.median(column):.2f}" for column in zip(*found, strict=True))
            print(f"| {kind} | {' | '.join(medians)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["table", "truth"], help="by default both")
    parser.add_argument("--table-pairs", type=int, default=1)
    parser.add_argument("--truth-pairs", type=int, default=11)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with torch.no_grad():
        if options.only != "truth":
            time_to_table(options.table_pairs)
        if options.only != "table":
            truth(works.prefill(), options.truth_pairs)


if __name__ == "__main__":
    main()
