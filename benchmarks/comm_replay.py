"""The time per call that a replay on 2 ranks reports, beside a bare torch.distributed loop's."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from opscope.api.workloads.replay_tasks import task_of_flags
from opscope.comm.replaying.launching import run_ranks
from opscope.comm.replaying.rank import RankReplay
from opscope.comm.replaying.results import summarise
from opscope.comm.replaying.task import Settings
from opscope.comm.replaying.world import World
from opscope.store.run import RunFolder

RANKS = 2
OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
# So many bytes pass in each loop, whatever the size of a call.
LOOP_BYTES = 1 << 25


def bare_call(op: str, size: int) -> partial:
    whole, other = (torch.zeros(size // 2, dtype=torch.bfloat16) for _ in range(2))
    share = torch.zeros(size // 2 // RANKS, dtype=torch.bfloat16)
    return {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(dist.all_gather_single, whole, share),
        "reduce_scatter": partial(dist.reduce_scatter_single, share, whole),
        "all_to_all": partial(dist.all_to_all_single, other, whole),
    }[op]


class WithBareLoop(World):
    """Runs the bare loop before each replayed step, so that both meet the same noise."""

    def __init__(self, store_file: str, call: partial, calls: int) -> None:
        super().__init__("cpu", store_file, timeout_s=60)
        self.call, self.calls, self.loops_ns = call, calls, []

    def line_up(self) -> int:
        dist.barrier()
        start_ns = time.perf_counter_ns()
        for _ in range(self.calls):
            self.call()
        self.loops_ns.append(time.perf_counter_ns() - start_ns)
        return super().line_up()


def times_ns(op: str, size: int, turns: int) -> tuple[float, float, float]:
    """Return the bare mean, the mean that the replay reports, and the loops' median ratio."""
    calls = max(2, LOOP_BYTES // size)
    flags = {"frame": "collective_test", "test_comm": op, "begin_size": size, "end_size": size}
    flags |= {"iter_num": calls, "epoch_num": turns}
    with tempfile.TemporaryDirectory() as folder:
        task = replace(task_of_flags(flags, Settings(), RANKS), out=Path(folder))

        def rank_main(store_file: str) -> list[int]:
            world = WithBareLoop(store_file, bare_call(op, size), calls)
            RankReplay(world, Settings()).run([task])
            return world.loops_ns[-turns:]

        bare = run_ranks(RANKS, rank_main, grace_s=60)[0]
        run = RunFolder(Path(folder))
        ours = [step["took_ns"] for step in run.rank_record(0)["steps"]]
        ratio = statistics.median(a / b for a, b in zip(ours, bare, strict=True))
        return statistics.fmean(bare) / calls, summarise(run).rows[0].mean_ns, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--ops", nargs="+", default=OPS, choices=OPS)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[1, 8, 64])
    arguments = parser.parse_args()

    print("| op | MiB | bare, us | reported, us | reported / bare | whole loop / bare, median |")
    print("|---|---|---|---|---|---|")
    for op in arguments.ops:
        for megabytes in arguments.megabytes:
            bare, ours, loop = times_ns(op, megabytes << 20, arguments.turns)
            cells = f"{bare / 1e3:,.0f} | {ours / 1e3:,.0f} | {ours / bare:.3f} | {loop:.3f}"
            print(f"| {op} | {megabytes} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
