"""Runs jobs under the real frameworks, and compares what every rank sends with what is generated.

python benchmarks/conformance/check.py [pytorch] [deepspeed] [megatron] [--only TEXT] [--keep DIR]
"""

import argparse
import importlib
import json
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from cases import CASES, CONFIGS

from opscope.api.running.options import Options
from opscope.api.runs import open_workload
from opscope.api.workloads.session import WorkloadSession
from opscope.comm.building import build_job
from opscope.comm.flags import read_flags
from opscope.comm.generating.step import events_of_rank
from opscope.comm.job import Job
from opscope.comm.replaying.launching import run_ranks
from opscope.comm.steady import steady_events
from opscope.ops.roots import DiscoveredRoots
from opscope.store.events import COMPUTE, Event
from opscope.store.run import RunFolder
from opscope.store.workloads import create_workload, read_events

GRACE_S = 20


def flags_in(text: str, configs: Path) -> dict:
    words = (flag.split() for flag in text.split("--")[1:])
    flags = read_flags((f"--{name}", value[0] if value else None) for name, *value in words)
    if name := flags.get("hf_config"):
        file = configs / f"{name}.json"
        file.write_text(json.dumps(CONFIGS[name]))
        flags["hf_config"] = str(file)
    return flags


def record(framework, job: Job, flags: dict, folder: Path) -> RunFolder | None:
    size = job.layout.world_size

    def rank_main(store_file: str) -> bool:
        store, rank = dist.FileStore(store_file), int(os.environ["RANK"])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        torch.manual_seed(0)
        session = WorkloadSession(DiscoveredRoots(None), folder, Options(kind="workload"))
        session.start()
        framework.train(job, flags)
        dist.barrier()
        session.stop()
        return True

    create_workload(folder, "", True, {"source": "recorded"}, "measured")
    endings = run_ranks(size, rank_main, GRACE_S)
    return open_workload(folder) if all(endings) else None


def calls_in(events: list[Event]) -> Counter:
    """Count calls by all that the network sees of them."""
    return Counter(
        (event.op, event.group, event.members, event.dtype, event.bytes, event.peer)
        for event in events
        if event.op not in (COMPUTE, "barrier")
    )


def gathers_twice(job: Job) -> bool:
    """megatron-core's dense and expert optimisers each gather all parameters; we count one."""
    return bool(job.model.experts) and job.distributed_optimizer and not job.overlap_param_gather


def with_second_gather(calls: Counter) -> Counter:
    gathers = ("all_gather", "dp"), ("all_gather", "expert_dp")
    return calls + Counter({call: count for call, count in calls.items() if call[:2] in gathers})


def differences(generated: Counter, recorded: Counter) -> list[str]:
    sides = ("generated", generated - recorded), ("recorded", recorded - generated)
    return [
        f"only {side}: {count} x {op} of {size:,} bytes of {dtype} in {group} ({members})"
        + ("" if peer is None else f", peer {peer}")
        for side, calls in sides
        for (op, group, members, dtype, size, peer), count in calls.items()
    ]


def compare(name: str, job: Job, run: RunFolder | None) -> bool:
    if run is None:
        print(f"{name:34}the framework failed", flush=True)
        return False
    ranks = range(job.layout.world_size)
    generated = [calls_in(events_of_rank(job, rank)) for rank in ranks]
    recorded = [calls_in(steady_events(read_events(run, rank))) for rank in ranks]
    if is_known := gathers_twice(job):
        generated = [with_second_gather(counts) for counts in generated]
    calls = sum(counts.total() for counts in recorded)
    size = sum(call[4] * count for counts in recorded for call, count in counts.items())
    differing = [rank for rank in ranks if generated[rank] != recorded[rank]]
    verdict = f"differs on ranks {differing}" if differing else "identical"
    verdict += ", but for a second gather" if is_known else ""
    print(f"{name:34}{len(ranks):6}{calls:7,}{size:14,}  {verdict}", flush=True)
    for rank in differing[:1]:
        print(*(f"    {line}" for line in differences(generated[rank], recorded[rank])), sep="\n")
    return calls > 0 and not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", choices=[[], *CASES])
    parser.add_argument("--only", default="", help="Run the cases whose names contain this.")
    parser.add_argument("--keep", type=Path, help="Keep the recorded runs in this folder.")
    arguments = parser.parse_args()

    print(f"{'case':34}{'ranks':>6}{'calls':>7}{'bytes':>14}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # An optimiser imports this, which would take each forked rank seconds.
    importlib.import_module("torch._dynamo")
    agreed = []
    with tempfile.TemporaryDirectory() as scratch:
        for framework_name in arguments.frameworks or CASES:
            framework = importlib.import_module(f"train_{framework_name}")
            framework.prepare()
            for name, text in CASES[framework_name].items():
                if arguments.only in name:
                    flags = flags_in(text, Path(scratch))
                    job, folder = build_job(flags, print), Path(arguments.keep or scratch, name)
                    agreed.append(compare(name, job, record(framework, job, flags, folder)))
    print(f"{sum(agreed)} of {len(agreed)} cases agree in every call of every rank")
    sys.exit(0 if agreed and all(agreed) else 1)


if __name__ == "__main__":
    main()
