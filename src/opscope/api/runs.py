"""Opening what was recorded."""

import os
from pathlib import Path

from opscope.store.run import Run, RunFolder


def open_store(folder: Path) -> RunFolder:
    return RunFolder(folder)


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open the run in `folder`. It may be finished, killed, or still being recorded."""
    return Run(open_store(Path(folder)))
