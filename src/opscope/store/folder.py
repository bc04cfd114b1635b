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
from opscope.store.naming import RUNS_FOLDER, unused_folder
from opscope.store.schema import SCHEMAS

# Folders that are laid out as another tool has them.
TENSOR_DUMPS, TENSORBOARD = "tensor_dumps", "tensorboard"
MESSAGE_LOGS, STATISTICS_LOGS = "nvdlfw_inspect_logs", "nvdlfw_inspect_statistics_logs"
_FOREIGN = ("atb_dump_data", TENSOR_DUMPS, TENSORBOARD, MESSAGE_LOGS, STATISTICS_LOGS)
SUGGESTED_RULES, REPORT = "suggested-rules.yaml", "report.html"
# An inspection holds a run of its own there.
PROFILE = "profile"
# With --enable_visual these have a page, which must not outlive them.
_DRAWN_KINDS = ("workload", "prediction", "plan")
_FILES = (SUGGESTED_RULES, MANIFEST)
_RUN_ENTRIES = (*SCHEMAS, "payloads", "ranks", "origins", "sweep", *_FOREIGN, *_FILES)
_OUR_FILES = re.compile(r"\.?(rank|reserve|threads)-\d+|\.?\d+\.json")
# How long after the first rank another may still arrive at a folder that nobody named.
_JOIN_SECONDS = 600


def rank_file(folder: Path, rank: int) -> Path:
    return folder / "ranks" / f"{rank}.json"


def table_stem(folder: Path, table: str, rank: int) -> Path:
    return folder / table / f"rank-{rank}"


def payload_folder(folder: Path, rank: int) -> Path:
    return folder / "payloads" / f"rank-{rank}"


def origin_file(folder: Path, rank: int) -> Path:
    return folder / "origins" / f"rank-{rank}.json"


def sweep_folder(folder: Path, threads: int) -> Path:
    return folder / "sweep" / f"threads-{threads}"


def sweep_runs(folder: Path) -> list[Path]:
    """List the runs with fewer threads that were recorded along with this one."""
    return sorted(file.parent for file in folder.glob(f"sweep/threads-*/{MANIFEST}"))


def size_of_run(folder: Path) -> int:
    # By inode, since ATB's tree links an unchanged parameter into every round.
    sizes = {}
    for name in _RUN_ENTRIES:
        for file in [folder / name, *(folder / name).rglob("*.*")]:
            # Another rank may still be replacing its files.
            with contextlib.suppress(OSError):
                status = file.stat()
                sizes[status.st_ino] = status.st_size if file.is_file() else 0
    return sum(sizes.values())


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


def check_free(out: Path | None, force: bool) -> None:
    """Raise now what `create_run` would raise after a long wait for a model."""
    if out is not None and current_launch().token is None:
        _replaceable_entries(out, force)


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
        for entry in _replaceable_entries(folder, force):
            _remove_ours(entry)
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


def _replaceable_entries(folder: Path, force: bool) -> list[Path]:
    taken = [folder / name for name in _RUN_ENTRIES if os.path.lexists(folder / name)]
    if not taken:
        return []
    try:
        kind = read_manifest(folder).get("kind")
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
    if kind == "inspect":
        taken += filter(os.path.lexists, (folder / PROFILE, folder / REPORT))
    elif kind in _DRAWN_KINDS and _is_our_page(folder / REPORT):
        taken.append(folder / REPORT)
    return taken


def _is_our_page(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return b'<meta name="generator" content="opscope' in stream.read(1000)
    return False


def _remove_ours(entry: Path) -> None:
    """Whatever the user has put among a run's tables stays."""
    is_shared = entry.name not in _FOREIGN and entry.is_dir() and not entry.is_symlink()
    if is_shared and entry.name == PROFILE:
        _remove_inner_run(entry)
        return
    ours = [f for f in entry.iterdir() if _OUR_FILES.match(f.name)] if is_shared else [entry]
    for file in ours:
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            file.unlink()


def _remove_inner_run(folder: Path) -> None:
    entries = [folder / name for name in _RUN_ENTRIES if name != MANIFEST]
    for entry in filter(os.path.lexists, entries):
        _remove_ours(entry)
        with contextlib.suppress(OSError):
            entry.rmdir()
    # A table's folder that the user's files keep must still be known as a run's.
    if not any(map(os.path.lexists, entries)):
        for name in (MANIFEST, ".lock"):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _launch_folder(kind: str, label: str, launch: Launch) -> Path:
    runs = Path(RUNS_FOLDER)
    if launch.token is not None:
        for folder in sorted(runs.glob(f"*-{kind}-*"), reverse=True):
            if time.time() - folder.stat().st_mtime < _JOIN_SECONDS and _awaits(folder, launch):
                return folder
    return unused_folder(kind, label)
