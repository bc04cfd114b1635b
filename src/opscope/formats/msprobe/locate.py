"""Finds each rank's dump.json files, from any of the paths that stand for a dump."""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

DUMP = "dump.json"
_STEP = re.compile(r"step([0-9]{1,9})")
_PROCESS = re.compile(r"rank([0-9]{1,9})?|proc([0-9]{1,9})")


class StepFile(NamedTuple):
    step: int
    file: Path
    pid: int | None


def is_msprobe(path: Path) -> bool:
    return bool(_dump_files(path))


def find_ranks(path: Path) -> dict[int, list[StepFile]]:
    """A process without a rank takes the lowest that is free in its step, in the order of pids."""
    steps: dict[int, list[tuple[int | None, StepFile]]] = {}
    for file in _dump_files(path):
        folder = Path(os.path.realpath(file.parent))
        step, process = _STEP.fullmatch(folder.parent.name), _PROCESS.fullmatch(folder.name)
        rank, pid = (int(n) if n else None for n in (process.groups() if process else ("", "")))
        number = int(step[1]) if step else 0
        steps.setdefault(number, []).append((rank, StepFile(number, file, pid)))

    ranks: dict[int, list[StepFile]] = {}
    for _, found in sorted(steps.items()):
        taken = {rank for rank, _ in found}
        free = itertools.filterfalse(taken.__contains__, itertools.count())
        for rank, each in sorted(found, key=lambda pair: pair[1].pid or 0):
            ranks.setdefault(next(free) if rank is None else rank, []).append(each)
    return dict(sorted(ranks.items()))


def _dump_files(path: Path) -> list[Path]:
    if os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return [path] if path.suffix.lower() == ".json" else []
    steps = [path, *_subfolders(path, _STEP)]
    folders = [path, *(process for step in steps for process in _subfolders(step, _PROCESS))]
    return [folder / DUMP for folder in folders if os.path.lexists(folder / DUMP)]


def _subfolders(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return sorted(each for each in folder.iterdir() if pattern.fullmatch(each.name))
    except OSError:
        return []
