"""What --until-nan costs, as a ratio to a plain training step, beside other ways to find a NaN."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

MODEL = "distilbert/distilgpt2"
BATCH = (4, 128)
OURS, ANOMALY, MSPROBE = "opscope: until-nan", "torch: detect_anomaly", "msprobe: statistics, mix"

Step = Callable[[], None]


def seconds_of(step: Step, clock: Callable[[], float]) -> float:
    start = clock()
    step()
    return clock() - start


@contextlib.contextmanager
def tool(name: str, model: torch.nn.Module, step: Step, folder: Path) -> Iterator[Step]:
    """Yield a step under the tool."""
    if name == OURS:
        import opscope

        with opscope.dump(model, folder / "run", until_nan=True, force=True):
            step()  # The first step of a run has not seen the optimiser's state written.
            yield step
    elif name == ANOMALY:
        with torch.autograd.set_detect_anomaly(True):
            yield step
    else:
        from msprobe.pytorch import PrecisionDebugger

        # `msprobe overflow_check` reads this dump afterwards; its own time is not counted.
        debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=str(folder))

        def dumped_step() -> None:
            debugger.start(model)
            step()
            debugger.stop()
            debugger.step()

        yield dumped_step


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Pair each step with a plain one: just after it or, as msprobe patches torch, before all."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    clock = time.process_time if options.cpu_time else time.perf_counter

    def step() -> None:
        tokens = torch.randint(0, 50_000, BATCH)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    count = options.pairs if name == OURS else options.peer_pairs
    earlier = [seconds_of(step, clock) for _ in range(2 + count * (name == MSPROBE))][2:]
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(count):
            with tool(name, model, step, Path(scratch)) as watched_step:
                seconds = seconds_of(watched_step, clock)
            pairs.append((earlier.pop() if earlier else seconds_of(step, clock), seconds))
    ratios = [seconds / plain for plain, seconds in pairs]
    return {
        "ratio": statistics.median(ratios),
        "low": min(ratios),
        "high": max(ratios),
        "plain_s": statistics.median(plain for plain, _ in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has requirements-peers.txt installed")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--peer-pairs", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on 1 thread")
    parser.add_argument("--only", default="", help="run the arms whose name has this in it")
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.arm:
        torch.set_num_threads(options.threads)
        torch.manual_seed(0)
        with contextlib.redirect_stdout(sys.stderr):
            result = measure(options.arm, options)
        print(f"\n{json.dumps(result)}")
        return

    from opscope.store.manifest import describe_hardware

    print(MODEL, BATCH, f"threads: {options.threads}", describe_hardware())
    print("| Tool | Ratio | Range | Plain step, s |\n|---|---|---|---|")
    for name, python in {
        OURS: sys.executable,
        ANOMALY: sys.executable,
        MSPROBE: options.peers,
    }.items():
        if python and options.only in name:
            command = [python, __file__, *sys.argv[1:], "--arm", name]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr}")
            found = json.loads(done.stdout.splitlines()[-1])
            cells = "{ratio:.2f} | {low:.2f} to {high:.2f} | {plain_s:.2f}".format(**found)
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
