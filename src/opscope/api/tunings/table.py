"""The op table: a profile of the workload before tuning and after, by kernel and by kind of op."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from opscope.api.profiles.profiling import profiling
from opscope.api.running.options import Options
from opscope.ops.identity import path_name
from opscope.store.run import RunFolder
from opscope.timing.choice import Wanted
from opscope.timing.sections import Profile
from opscope.tuning.outcome import KindChange, OpTable, Outcome, Share
from opscope.tuning.workload import Workload

# For what is in no op of the plan: a pattern for its kernel's name, or else its module's class.
_KINDS = {
    "attention": "attention|softmax|bmm",
    "norm": "norm",
    "activation": "activation|gelu|relu|silu|tanh|sigmoid",
}
_MAX_RUNS, _PROFILED_NS = 7, 1e9


def op_table(
    original: nn.Module, tuned: nn.Module, workload: Workload, outcome: Outcome
) -> OpTable:
    known = {path_name(op.path): op.kind for op in outcome.ops}
    classes = {path_name(path): type(m).__name__ for path, m in original.named_modules()}
    speed = outcome.speed
    runs = max(1, min(_MAX_RUNS, int(_PROFILED_NS / speed.before_ns)))
    shares, kinds = [], []
    for model in (original, tuned):
        times, calls = _profile(model, workload, runs, speed.threads)
        shares.append(_by_kernel(times, calls))
        by_kind: Counter[str] = Counter()
        for (path, kernel), time_ns in times.items():
            by_kind[_kind_of(path, kernel, known, classes)] += time_ns
        kinds.append(by_kind)
    before, after = kinds
    changes = [
        KindChange(kind, before[kind], after[kind]) for kind, _ in (before + after).most_common()
    ]
    return OpTable(shares[0], shares[1], changes)


def _profile(
    model: nn.Module, workload: Workload, runs: int, threads: int
) -> tuple[Counter[tuple[str, str]], Counter[tuple[str, str]]]:
    """Return each op's time and calls in one run, by path and kernel."""
    times: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    options = Options(kind="profile", warm_up=0, threads=threads)
    with tempfile.TemporaryDirectory(prefix="opscope-") as folder, torch.no_grad():
        with profiling(model, folder, options, force=False):
            for _ in range(runs):
                workload.run(model)
        for section in Profile(RunFolder(Path(folder)), Wanted(), must_match=False).sections:
            ops, kernels = section.grouped("op"), dict(section.groups_of_ops("kind"))
            for number, name in enumerate(ops.names):
                key = name.partition("#")[0].removesuffix(f"/{kernels[name]}"), kernels[name]
                # The median, as another program can stall any one round.
                times[key] += np.median(ops.samples[number]) * len(section.rounds) / runs
                calls[key] += ops.means["calls"][number] * len(section.rounds) / runs
    return times, calls


def _by_kernel(
    times: Mapping[tuple[str, str], float], calls: Mapping[tuple[str, str], float]
) -> list[Share]:
    total_ns, rows = sum(times.values()) or 1, []
    for name in {kernel for _, kernel in times}:
        self_ns, count = (
            float(sum(v for key, v in each.items() if key[1] == name)) for each in (times, calls)
        )
        rows.append(Share(name, self_ns, self_ns / total_ns, count))
    return sorted(rows, key=lambda row: -row.self_ns)


def _kind_of(path: str, kernel: str, known: Mapping[str, str], classes: Mapping[str, str]) -> str:
    # A swapped attention has its projections as modules inside it.
    if kind := known.get(path) or known.get(path.rpartition(".")[0]):
        return kind
    for name in (kernel, classes.get(path, "")):
        for kind, pattern in _KINDS.items():
            if re.search(pattern, name, re.IGNORECASE):
                return kind
    return "other"
