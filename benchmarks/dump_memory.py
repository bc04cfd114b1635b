"""Resident memory through a long dump of every module's tensors. Linux only."""

import argparse
import tempfile
from pathlib import Path

import torch
from dump_arms import MODEL
from transformers import AutoModelForCausalLM

import opscope


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1, help="1,000 rounds of 16 write 25 GB")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    print("| After | Resident, MB |\n|---|---|")
    with tempfile.TemporaryDirectory() as out, torch.no_grad():
        with opscope.dump(model, out, task="all", max_bytes=10**12):
            for round in range(1, options.rounds + 1):
                model(torch.randint(0, 40_000, (1, options.tokens)))
                if round in (100, 300, options.rounds):
                    print(f"| {round:,} rounds | {megabytes('VmRSS'):.0f} |", flush=True)
        print(f"| closing the run | {megabytes('VmRSS'):.0f} |")


if __name__ == "__main__":
    main()
