"""What `opscope report` makes of runs of a million events: its time, the page's size, its opening.

Usage: python benchmarks/report_scale.py [--events 1000000] [--kinds profile dump] [--keep FOLDER]
It needs Chromium. From asking for the file, "open" is until its tables and first chart stand, and
"drawn" until the last chart does.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import measured_process
import torch
from torch import nn

import opscope
from opscope.store.events import Event
from opscope.store.workloads import create_workload, write_events

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import browsing

BLOCKS, WIDTH, OPENINGS = 48, 8, 3
TABLES = {"profile": "timings", "dump": "tensors", "rules": "stats"}
TENSORS = ["activation", "weight", "gradient"]
STATS = ["min", "max", "mean", "std", "l1_norm", "l2_norm"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.act, self.down = nn.GELU(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.act(self.up(self.norm(x))))


def record(kind: str, out: Path, rounds: int) -> int:
    """Return the number of rows in the run's main table."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    if kind == "rules":
        feature = {"enabled": True, "stats": STATS, "tensors": TENSORS}
        rule = {"enabled": True, "layers": {"layer_types": ["all"]}, "LogTensorStats": feature}
        (file := out.with_suffix(".yaml")).write_text(json.dumps({"all": rule}))
        with opscope.rules(model, file, out, force=True):
            for _ in range(rounds):
                model(torch.randn(4, WIDTH)).sum().backward()
                opscope.step()
    else:
        with torch.no_grad(), getattr(opscope, kind)(model, out, force=True):
            for _ in range(rounds):
                model(torch.randn(4, WIDTH))
    return len(opscope.load_run(out).table(TABLES[kind]))


def write_workload(out: Path, count: int) -> None:
    """As if recorded: each layer computes, and then sums over its group."""
    create_workload(out, "", True, {"source": "recorded", "world_size": 2}, "measured")
    events = []
    for n in range(count):
        step, place = divmod(n // 2, 2 * BLOCKS)
        path, phase = f"layers.{place % BLOCKS}", "forward" if place < BLOCKS else "backward"
        times = {"start_ns": n * 50_000, "end_ns": n * 50_000 + 45_000, "duration_ns": 45_000}
        sent = {"group": "tp", "members": "0-1", "bytes": 4096 * (1 + place)} if n % 2 else {}
        order = {"event": n, "after": (n - 1,) * (n > 0), "step": step}
        events.append(
            Event("all_reduce" if sent else "compute", path, phase, **times | sent | order)
        )
    write_events(out, 0, events)


def build(kind: str, out: Path, events: int) -> None:
    if kind == "workload":
        write_workload(out, events)
    else:
        record(kind, out, math.ceil(events / record(kind, out, 1)))


def seconds_until_open_and_drawn(file: Path) -> tuple[float, float]:
    with browsing.opened(file) as report:
        report.page.goto("about:blank")
        start = time.perf_counter()
        report.page.goto(file.as_uri())
        report.page.wait_for_selector(".drawing:not(:empty)")
        open_s = time.perf_counter() - start
        report.page.wait_for_selector("body[data-ready]")
        return open_s, time.perf_counter() - start


def measure(name: str, runs: list[Path], file: Path) -> None:
    command = [sys.executable, "-m", "opscope", "report", *map(str, runs), "-o", str(file)]
    usage = measured_process.run([*command, "--force"])
    if usage.stderr:
        sys.exit(usage.stderr)
    openings = [seconds_until_open_and_drawn(file) for _ in range(OPENINGS)]
    open_s, drawn_s = map(statistics.median, zip(*openings, strict=True))
    print(
        f"| {name} | {usage.seconds:.1f} | {usage.peak_bytes / 1e6:,.0f} "
        f"| {file.stat().st_size / 1e6:.1f} | {open_s:.1f} | {drawn_s:.1f} |",
        flush=True,
    )


def main() -> None:
    kinds = ["profile", "dump", "rules", "workload"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are then reused")
    options = parser.parse_args()

    print("| Run | Writing s | Peak MB | Page MB | Open s | Drawn s |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        runs = [folder / f"{kind}-{options.events}" for kind in options.kinds]
        for kind, run in zip(options.kinds, runs, strict=True):
            if not run.exists():
                build(kind, run, options.events)
            measure(kind, [run], folder / f"{kind}.html")
        if len(runs) > 1:
            measure("all on one page", runs, folder / "all.html")


if __name__ == "__main__":
    main()
