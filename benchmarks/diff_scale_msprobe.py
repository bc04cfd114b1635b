"""Write the two msprobe dumps that diff_scale.py times, and name them in FOLDER/pair.json."""

import json
import math
import sys
from pathlib import Path

import fault_models
import torch
from fault_msprobe import compare, dump


def record(folder: Path, dtype: str, rounds: int) -> Path:
    model = fault_models.load("minilm", dtype)
    chance = torch.Generator().manual_seed(0)

    def forward() -> None:
        for _ in range(rounds):
            model(torch.randint(1000, 30_000, (1, 4), generator=chance))

    with torch.no_grad():
        return dump("statistics", folder, model, forward)


def main() -> None:
    folder, rows = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    one = record(folder, "float32", 1)
    rounds = math.ceil(rows / len(compare(one, one, folder / "one-round")))
    pair = [str(record(folder, dtype, rounds)) for dtype in ("float32", "bfloat16")]
    (folder / "pair.json").write_text(json.dumps([rounds, *pair]))


if __name__ == "__main__":
    main()
