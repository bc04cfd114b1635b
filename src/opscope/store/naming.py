"""Where a run goes when the user names no folder."""

import itertools
import re
import time
from pathlib import Path

RUNS_FOLDER = "opscope-runs"
# Within a run: what llama.cpp has recorded, until it is turned into tables.
SPOOLS = ".spools"


def new_folder_name(kind: str, label: str) -> str:
    words = re.sub(r"[^\w.-]+", "-", Path(label).name)[:60] or "python"
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{words}"


def unused_folder(kind: str, label: str) -> Path:
    name = new_folder_name(kind, label)
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(folder for name in names if not (folder := Path(RUNS_FOLDER, name)).exists())
