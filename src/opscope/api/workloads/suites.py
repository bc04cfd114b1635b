"""The ten rows of AICB's suite, generated or made ready to replay. Each is a run of its own."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opscope.api.workloads.generating import Generated, generate
from opscope.api.workloads.replay_tasks import task_of_job
from opscope.comm.building import build_job
from opscope.comm.flags import Flags
from opscope.comm.job import Job
from opscope.comm.presets import SUITE
from opscope.comm.replaying.task import Settings, Task
from opscope.errors import InputError
from opscope.store.folder import check_free
from opscope.store.naming import unused_folder


def row_folders(rows: str, flags: Flags, out: Path | None, force: bool) -> dict[int, Path]:
    if "suite_row" in flags:
        raise InputError(f"--suite_row is for one job; here write --rows {flags['suite_row']}")
    parent = out or unused_folder("workload", "suite")
    folders = {number: parent / f"row-{number:02}" for number in _numbers_in(rows)}
    for folder in folders.values():
        check_free(folder, force)
    return folders


def _numbers_in(rows: str) -> list[int]:
    numbers: set[int] = set()
    for part in rows.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*", part)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 1 <= first <= last <= len(SUITE):
            raise InputError(f'--rows: "{part}" is not among rows 1 to 10; write them as 1-3,8')
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def generate_rows(folders: dict[int, Path], flags: Flags, force: bool) -> dict[int, Generated]:
    rank, jobs = flags.get("rank", 0), {}
    for number in folders:
        with _naming_the_row(number):
            jobs[number] = _job(number, flags)
            jobs[number].layout.check_rank(rank)
    return {number: generate(job, flags, folders[number], force) for number, job in jobs.items()}


def row_tasks(folders: dict[int, Path], flags: Flags, settings: Settings, size: int) -> list[Task]:
    """With a scale, a row that the launch is too small for is folded from its own world."""
    tasks = []
    for number, folder in folders.items():
        with _naming_the_row(number, "; or add --scale, which folds a row onto fewer ranks"):
            try:
                job = _job(number, {"world_size": size} | flags)
            except InputError:
                if settings.scale is None:
                    raise
                job = _job(number, flags)
        tasks.append(replace(task_of_job(job, flags, settings, size), out=folder))
    return tasks


def _job(number: int, flags: Flags) -> Job:
    # A flag for all rows is bound to be idle in some.
    return build_job(flags | {"suite_row": number}, lambda _: None)


@contextlib.contextmanager
def _naming_the_row(number: int, advice: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"row {number}: {error}{advice}") from None
