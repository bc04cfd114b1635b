"""The process's peak memory as a profile passes a million events, all within one round."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch

import opscope


class Loop(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.step = torch.nn.Tanh()

    def forward(self, x: torch.Tensor, events: int) -> torch.Tensor:
        for done in range(2, events + 1, 2):
            # More shapes in all than are ever remembered.
            self.step(x[: done // 32 % len(x)])
            if done % (events // 5) == 0:
                report(f"{done:,} events")
        return x


def report(moment: str) -> None:
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"| {moment} | {megabytes:.0f} | {time.process_time():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    events = parser.parse_args().events
    torch.set_num_threads(1)
    model = Loop()
    print("| After | Peak resident, MB | CPU, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        with opscope.profile(model, Path(scratch, "run")) as folder:
            report("attaching")
            model(torch.zeros(8192), events)
        report("closing")
        print(f"\n{opscope.load_run(folder).table('timings').num_rows:,} rows of timings")


if __name__ == "__main__":
    main()
