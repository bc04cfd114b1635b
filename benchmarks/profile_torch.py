"""What profiling costs in PyTorch, as a ratio to the plain time, beside torch.profiler."""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import Callable

import profile_torch_work as works
import torch

from opscope.store.manifest import describe_hardware

Clock = Callable[[], float]


def time_block(
    work: works.Work, tool: works.Tool, rounds: int, clock: Clock
) -> tuple[float, float]:
    """Return the time of a round after the first, and that of all with starting and stopping."""
    run = work.prepare()
    gc.collect()
    opened = clock()
    with tool(work.model):
        run()
        start = clock()
        for _ in range(rounds):
            run()
        steady = (clock() - start) / rounds
    return steady, clock() - opened


def compare(work: works.Work, names: list[str], pairs: int, rounds: int, clock: Clock) -> None:
    def plain() -> tuple[float, float]:
        return time_block(work, lambda model: contextlib.nullcontext(), rounds, clock)

    for name in names:  # Imports and first calls.
        time_block(work, works.TOOLS[name], 1, clock)
    steady: dict[str, list[float]] = {name: [] for name in names}
    whole: dict[str, list[float]] = {name: [] for name in names}
    before = plain()
    for _ in range(pairs):
        found = {name: time_block(work, works.TOOLS[name], rounds, clock) for name in names}
        after = plain()
        for name, times in found.items():
            steady[name].append(2 * times[0] / (before[0] + after[0]))
            whole[name].append(2 * times[1] / (before[1] + after[1]))
        before = after

    print(f"\n{work.title}: {before[0] * 1e3:.0f} ms a round; {pairs} blocks of {rounds + 1}\n")
    print("| Tool | Ratio | Quartiles | With start and stop |\n|---|---|---|---|")
    for name in names:
        low, middle, high = statistics.quantiles(steady[name], n=4, method="inclusive")
        in_all = statistics.median(whole[name])
        print(f"| {name} | {middle:.2f} | {low:.2f} to {high:.2f} | {in_all:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=["prefill", "decode"], help="by default both")
    parser.add_argument("--only", default="", help="run the tools whose name has this in it")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on 1 thread")
    options = parser.parse_args()

    torch.set_num_threads(1 if options.cpu_time else options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    names = [name for name in works.TOOLS if options.only in name]
    print(describe_hardware(), f"{torch.get_num_threads()} threads")
    for load, rounds in ((works.prefill, 3), (works.decode, 12)):
        if options.work in (None, load.__name__):
            with torch.no_grad():
                compare(load(), names, options.pairs, rounds, clock)


if __name__ == "__main__":
    main()
