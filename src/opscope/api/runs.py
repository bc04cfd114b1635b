"""Opening what was recorded."""

import os
from pathlib import Path

from opscope.errors import InputError
from opscope.formats.atb import AtbFolder, is_atb
from opscope.store.manifest import MANIFEST, read_json
from opscope.store.run import Run, RunFolder
from opscope.store.schema import FORMAT_NAME


def open_store(folder: Path) -> RunFolder:
    return AtbFolder(folder) if not _is_ours(folder) and is_atb(folder) else RunFolder(folder)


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
