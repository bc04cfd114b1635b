"""Time and peak memory of the commands that read a profile, as the profile grows.

Usage: python benchmarks/read_profile.py [--ops 250000 1000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile

import measured_process

OPS_A_ROUND = 5000
RECORD = f"""
import sys, torch, opscope

class Block(torch.nn.Module):
    def forward(self, x):
        for _ in range(25):
            x = x.neg().relu()
        return x

model = torch.nn.Sequential(*(Block() for _ in range({OPS_A_ROUND} // 50)))
with torch.no_grad(), opscope.profile(model, sys.argv[1], force=True):
    for _ in range(int(sys.argv[2]) // {OPS_A_ROUND}):
        model(torch.ones(4))
"""


def measure(*words: str) -> str:
    usage = measured_process.run([sys.executable, "-m", "opscope", *words])
    if usage.stderr:
        sys.exit(usage.stderr)
    return f"{usage.seconds:5.2f} s, {usage.peak_bytes / 1e6:4.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[250_000, 1_000_000])
    with tempfile.TemporaryDirectory() as run:
        for ops in parser.parse_args().ops:
            subprocess.run([sys.executable, "-c", RECORD, run, str(ops)], check=True)
            print(f"{ops:,} ops")
            print(f"  show      {measure('show', run)}")
            print(f"  diff      {measure('diff', run, run)}")
            for name in ("perfetto", "markdown"):
                print(f"  {name}  {measure('export', run, '--format', name, '-o', os.devnull)}")


if __name__ == "__main__":
    main()
