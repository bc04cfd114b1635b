"""Predicted against published step times, and the time that `plan` takes as a whole process.

python benchmarks/comm_predict.py [--rows]
"""

import argparse
import itertools
import statistics
import sys
import tempfile

import measured_process
from comm_published import RUNS, Run

from opscope.api.workloads.predicting import Predicted, predict_flags
from opscope.comm.flags import read_flags

PLAN = (
    "--suite_row 7 --world_size 16384 --global_batch 2048 --use_flash_attn --cluster h100 --force"
)


def predicted(run: Run) -> Predicted:
    typed = (part.split() for part in run.flags.split("--")[1:])
    return predict_flags(read_flags((name, value[0] if value else None) for name, *value in typed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="print each run too")
    show_rows = parser.parse_args().rows

    print("| Runs | Count | Constants | Mean error | Worst error |\n|---|--:|---|--:|--:|")
    sources = list(dict.fromkeys(run.source for run in RUNS))
    ordered = sorted(RUNS, key=lambda run: (not run.fitted, sources.index(run.source)))
    for (source, fitted), runs in itertools.groupby(ordered, lambda run: (run.source, run.fitted)):
        errors = []
        for run in runs:
            found = predicted(run).prediction
            errors.append(found.step_s / run.step_s - 1)
            if show_rows:
                print(
                    f"  {run.name:40} published {run.step_s:7.3f} s, predicted "
                    f"{found.step_s:7.3f} s, {errors[-1]:+6.1%}, {found.memory.total / 1e9:.0f} GB"
                    + (f" (published {run.peak_gib * 2**30 / 1e9:.0f})" if run.peak_gib else "")
                )
        print(
            f"| {source} | {len(errors)} | {'fitted' if fitted else 'held out'} | "
            f"{statistics.fmean(map(abs, errors)):.1%} | {max(errors, key=abs):+.1%} |"
        )

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "opscope", "comm", "plan", *PLAN.split(), "-o", folder]
        uses = [measured_process.run(command) for _ in range(3)]
    print(f"\n{uses[0].stdout.splitlines()[0]}")
    seconds = statistics.median(use.seconds for use in uses)
    print(f"plan, Llama 3 405B on 16,384 ranks: {seconds:.2f} s, {uses[0].peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
