"""Opening what was recorded."""

import os
from pathlib import Path

from opscope.errors import InputError
from opscope.formats.atb import AtbFolder, is_atb
from opscope.store.manifest import MANIFEST, read_json
from opscope.store.naming import RUNS_FOLDER
from opscope.store.run import Run, RunFolder
from opscope.store.schema import FORMAT_NAME


def open_store(folder: Path, salvage: bool = False) -> RunFolder:
    if _is_ours(folder):
        return RunFolder(folder)
    if is_atb(folder):
        return AtbFolder(folder)
    # The output folder of load.sh, say.
    inside = sorted(run for run in (folder / RUNS_FOLDER).glob("*") if _is_ours(run))
    if inside:
        raise InputError(f"{folder}: not a run, but it holds some; the newest is {inside[-1]}")
    return RunFolder(folder)


def _is_ours(folder: Path) -> bool:
    # ATB dumps into the current folder, which may hold some other program's manifest.
    try:
        return read_json(folder / MANIFEST).get("format") == FORMAT_NAME
    except InputError:
        return False


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open the run, or the ATB dump, in `folder`.

    A run may be finished, killed, or still being recorded.
    """
    return Run(open_store(Path(folder)))
