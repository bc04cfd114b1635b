"""Time `opscope inspect` as a whole process, once its model is downloaded, and stage by stage."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import measured_process

MODELS = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
STAGES = {
    "load": "Imports and loading",
    "values": "Values",
    "time": "Modules' times",
    "profile": "Kernels and threads",
    "errors": "INT8 and FP8 errors",
    "int8": "INT8 times",
}


def inspect(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        usage = measured_process.run([sys.executable, "-m", "opscope", "inspect", model, "-o", out])
        record = Path(out, "ranks", "0.json")
        if not record.exists():
            sys.exit(usage.stderr)
        seconds = json.loads(record.read_text())["inspection"]["stage_seconds"]
    return {
        "Whole command, s": usage.seconds,
        **{title: seconds[stage] for stage, title in STAGES.items()},
        "The rest: start, first call, reading, page, exit": usage.seconds - sum(seconds.values()),
        "Peak memory, GB": usage.peak_bytes / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    columns = []
    for model in arguments.models:
        # The first run downloads the model, and fills the file cache.
        _, *runs = (inspect(model) for _ in range(arguments.runs + 1))
        columns.append({row: statistics.median(run[row] for run in runs) for row in runs[0]})
    print(f"| Median of {arguments.runs} | {' | '.join(arguments.models)} |")
    print(f"|---|{'--:|' * len(columns)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(f'{column[row]:.1f}' for column in columns)} |")


if __name__ == "__main__":
    main()
