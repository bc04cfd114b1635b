"""`opscope diff` on big runs, as a whole process: seconds for many rows, memory for many bytes."""

import argparse
import csv
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import fault_models
import measured_process
import torch
from torch import nn

import opscope
from opscope.store.manifest import describe_hardware

HERE = Path(__file__).parent
DTYPES = ("float32", "bfloat16")  # Of the reference, and of the candidate.
SHAPES = {  # The model, the depth, and the tokens in a round.
    "few large rounds": ("smollm2", "kernel", 16),
    "many small rounds": ("minilm", "layer", 4),
}


def record(model: nn.Module, out: Path, rounds: int, tokens: int, **options: Any) -> Path:
    """Each round has new tokens, the same in every run."""
    chance = torch.Generator().manual_seed(0)
    with torch.no_grad(), opscope.dump(model, out, max_bytes=10**13, **options) as run:
        for _ in range(rounds):
            model(torch.randint(1000, 30_000, (1, tokens), generator=chance))
    return run


def rows_of(run: Path) -> int:
    return opscope.load_run(run).table("tensors").num_rows


def bytes_of(run: Path) -> int:
    return sum(file.stat().st_size for file in run.rglob("*") if file.is_file())


def record_pair(
    name: str, folder: Path, unit: str, least: float, tokens: int, **options: Any
) -> tuple[list[Path], int]:
    """Two runs, with enough rounds for the smaller to have `least` rows or bytes."""
    size_of = rows_of if unit == "rows" else bytes_of
    models = [fault_models.load(name, dtype) for dtype in DTYPES]
    # Only the first round has the weights, so a later one tells how fast a run grows.
    growth = min(
        size_of(record(model, folder / f"two-{dtype}", 2, tokens, **options))
        - size_of(record(model, folder / f"one-{dtype}", 1, tokens, **options))
        for model, dtype in zip(models, DTYPES, strict=True)
    )
    rounds = math.ceil(least / growth)
    return [
        record(model, folder / dtype, rounds, tokens, **options)
        for model, dtype in zip(models, DTYPES, strict=True)
    ], rounds


def diff(runs: list[Path], limit_bytes: int = 0) -> tuple[str, measured_process.Usage]:
    command = [sys.executable, "-m", "opscope", "diff", *map(str, runs), "--json"]
    usage = measured_process.run(command, limit_bytes)
    try:  # The exit code cannot tell a difference from a failure; the answer can.
        return json.loads(usage.stdout)["verdict"], usage
    except (ValueError, KeyError):
        sys.exit(f"opscope diff gave no verdict:\n{usage.stderr[-4000:]}")


def time_opscope(shape: str, options: argparse.Namespace) -> None:
    name, depth, tokens = SHAPES[shape]
    with tempfile.TemporaryDirectory() as scratch:
        runs, rounds = record_pair(name, Path(scratch), "rows", options.rows, tokens, depth=depth)
        rows = min(map(rows_of, runs))
        verdicts, usages = zip(*(diff(runs) for _ in range(options.repeats)), strict=True)
    seconds = statistics.median(usage.seconds for usage in usages)
    cells = f"{rows:,} | {rounds:,} | {seconds:.2f} | {usages[0].peak_bytes / 1e6:.0f}"
    print(f"| opscope: {shape} | {cells} | {verdicts[0]} |", flush=True)


def time_msprobe(options: argparse.Namespace) -> None:
    """It compares one step with one step, so all the rounds go into a single step."""
    with tempfile.TemporaryDirectory() as scratch:
        script = [options.peers, str(HERE / "diff_scale_msprobe.py"), scratch, str(options.rows)]
        done = subprocess.run(script, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"msprobe's dump failed:\n{done.stderr[-4000:]}")
        rounds, reference, candidate = json.loads((Path(scratch) / "pair.json").read_text())
        out = Path(scratch) / "result"
        msprobe = Path(options.peers).with_name("msprobe")
        command = [str(msprobe), "compare", "-gp", reference, "-tp", candidate, "-o", str(out)]
        usage = measured_process.run(command)
        tables = list(out.glob("compare_result*.csv"))
        if not tables:
            sys.exit(f"msprobe compare wrote no table:\n{(usage.stdout + usage.stderr)[-4000:]}")
        with tables[0].open(encoding="utf-8-sig") as table:
            rows = sum(1 for _ in csv.DictReader(table))
    cells = f"{rows:,} | {rounds:,} | {usage.seconds:.2f} | {usage.peak_bytes / 1e6:.0f}"
    print(f"| msprobe: modules, in one step | {cells} | |", flush=True)


def measure_memory(gigabytes: float, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs, rounds = record_pair(
            "minilm", Path(scratch), "bytes", gigabytes * 1e9, 256, task="tensor"
        )
        sizes = " + ".join(f"{bytes_of(run) / 1e9:.1f}" for run in runs)
        verdict, usage = diff(runs, int(options.limit_mb * 1e6))
    cells = f"{options.limit_mb:.0f} | {usage.peak_bytes / 1e6:.0f} | {usage.seconds:.1f}"
    print(f"| {sizes} | {rounds:,} | {cells} | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["time", "memory"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", help="a Python that has requirements-peers.txt installed")
    parser.add_argument("--rows", type=int, default=100_000, help="in each statistics run")
    parser.add_argument("--repeats", type=int, default=5, help="the time is their median")
    parser.add_argument(
        "--gigabytes",
        nargs="+",
        type=float,
        default=[0.5, 2],
        help="of the bf16 tensor run; the fp32 one is twice as large",
    )
    parser.add_argument(
        "--limit-mb", type=float, default=1500, help="RLIMIT_DATA of the diff; 0 for none"
    )
    options = parser.parse_args()

    torch.set_num_threads(1)
    print(describe_hardware())
    if "time" in options.parts:
        print("\n| Tool | Rows a run | Rounds | Seconds | Peak RSS, MB | Verdict |")
        print("|---|---|---|---|---|---|")
        for shape in SHAPES:
            time_opscope(shape, options)
        if options.peers:
            time_msprobe(options)
    if "memory" in options.parts:
        print("\n| Runs, GB | Rounds | Limit, MB | Peak RSS, MB | Seconds | Verdict |")
        print("|---|---|---|---|---|---|")
        for gigabytes in options.gigabytes:
            measure_memory(gigabytes, options)


if __name__ == "__main__":
    main()
