"""Getting a run folder, and a rank in it, without overwriting anything.

The ranks of a launch cannot talk yet when they need their folder. They know it as theirs if it
has their launch's token and their own rank is still free.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from opscope.errors import InputError
from opscope.store.launch import Launch, current_launch
from opscope.store.manifest import MANIFEST, new_manifest, read_manifest, write_json
from opscope.store.schema import SCHEMAS

RUNS_FOLDER = "opscope-runs"
_RUN_ENTRIES = (*SCHEMAS, "payloads", "ranks", "atb_dump_data", MANIFEST)
# How long after the first rank another may still arrive at a folder that nobody named.
_JOIN_SECONDS = 600


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.json"


def table_stem(folder: Path, table: str, rank: int) -> Path:
    return folder / table / f"rank-{rank}"


def payload_folder(folder: Path, rank: int) -> Path:
    return folder / "payloads" / f"rank-{rank}"


def create_run(out: Path | None, kind: str, label: str, force: bool) -> Path:
    """Make a run at `out`, or by default in a new folder, or join the one of this launch."""
    launch = current_launch()
    try:
        if out is not None:
            with locked(out):
                _prepare(out, kind, launch, force)
            return out.absolute()
        with locked(Path(RUNS_FOLDER)):
            folder = _launch_folder(kind, label, launch)
            folder.mkdir(exist_ok=True)
            _prepare(folder, kind, launch, force=False)
        return folder.absolute()
    except OSError as error:
        raise InputError(
            f"{out or RUNS_FOLDER}: cannot write a run here ({error.strerror}); "
            "choose another folder"
        ) from error


def new_folder_name(kind: str, label: str) -> str:
    words = re.sub(r"[^\w.-]+", "-", Path(label).name)[:60]
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{words}"


def claim_rank(folder: Path, kind: str) -> int:
    """Take this process's rank or, if another process has it, the first beyond the launch's."""
    launch = current_launch()
    with locked(folder):
        if not (folder / MANIFEST).exists():
            write_json(folder / MANIFEST, new_manifest(kind, launch.token))
        (folder / "ranks").mkdir(exist_ok=True)
        for rank in itertools.chain([launch.rank], itertools.count(launch.world_size)):
            file = rank_file(folder, rank)
            if not file.exists() or not file.stat().st_size:
                break
        write_json(file, {"rank": rank, "pid": os.getpid()})
    return rank


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        # Some cluster file systems have no locks; only --force across ranks really needs one.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _prepare(folder: Path, kind: str, launch: Launch, force: bool) -> None:
    if not _awaits(folder, launch):
        _clear(folder, force)
        write_json(folder / MANIFEST, new_manifest(kind, launch.token))
    # An empty file says that this rank has arrived; `claim_rank` fills it.
    (folder / "ranks").mkdir(exist_ok=True)
    rank_file(folder, launch.rank).touch()


def _awaits(folder: Path, launch: Launch) -> bool:
    if launch.token is None or rank_file(folder, launch.rank).exists():
        return False
    try:
        return read_manifest(folder).get("launch") == launch.token
    except InputError:
        return False


def _clear(folder: Path, force: bool) -> None:
    taken = [folder / name for name in _RUN_ENTRIES if os.path.lexists(folder / name)]
    if not taken:
        return
    try:
        read_manifest(folder)
    except InputError:
        raise InputError(
            f'{folder}: "{taken[0].name}" is there and is not part of a run that this opscope '
            "can replace; choose another folder"
        ) from None
    if not force:
        raise InputError(
            f"{folder}: already holds a run; choose another folder, "
            "or replace it with --force (force=True in Python)"
        )
    for entry in taken:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _launch_folder(kind: str, label: str, launch: Launch) -> Path:
    runs = Path(RUNS_FOLDER)
    if launch.token is not None:
        for folder in sorted(runs.glob(f"*-{kind}-*"), reverse=True):
            if time.time() - folder.stat().st_mtime < _JOIN_SECONDS and _awaits(folder, launch):
                return folder
    name = new_folder_name(kind, label)
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(runs / name for name in names if not (runs / name).exists())
