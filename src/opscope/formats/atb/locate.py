"""Finds the processes and rounds of a dump, from any of the folders that stand for it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from opscope.formats.atb.layout import OP_FOLDER, PROCESS_FOLDER, ROOT, ROUND_FOLDER, STATISTICS


class Process(NamedTuple):
    name: str
    device: int
    pid: int
    rounds: dict[int, Path]
    root: Path | None  # atb_dump_data, unless the folder has been taken out of it


def is_atb(folder: Path) -> bool:
    """Say whether this is atb_dump_data, the folder that holds it, or a process or round in it."""
    return (folder / ROOT / "data").is_dir() or bool(find_processes(folder))


def find_processes(folder: Path) -> list[Process]:
    folder = Path(os.path.realpath(folder))
    if _is_round(folder):
        number = int(folder.name) if ROUND_FOLDER.fullmatch(folder.name) else 0
        return [_process(folder.parent, {number: folder})]
    if rounds := _rounds_in(folder):
        return [_process(folder, rounds)]
    root = folder / ROOT if (folder / ROOT).is_dir() else folder
    data = next(iter(_subfolders(root, re.compile("data"))), root)
    found = (_process(each, _rounds_in(each)) for each in _subfolders(data, PROCESS_FOLDER))
    return sorted((p for p in found if p.rounds), key=lambda p: (p.device, p.pid))


def _process(folder: Path, rounds: dict[int, Path]) -> Process:
    named = PROCESS_FOLDER.fullmatch(folder.name)
    device, pid = map(int, named.groups()) if named else (0, 0)
    root = folder.parent.parent if folder.parent.name == "data" else None
    return Process(folder.name, device, pid, rounds, root)


def _rounds_in(folder: Path) -> dict[int, Path]:
    found = (each for each in _subfolders(folder, ROUND_FOLDER) if _is_round(each))
    return dict(sorted((int(each.name), each) for each in found))


def _is_round(folder: Path) -> bool:
    # A round has no statistic.csv if ATB dropped every row. "0_123" is a process, not an op.
    return os.path.lexists(folder / STATISTICS) or (
        bool(ROUND_FOLDER.fullmatch(folder.name))
        and any(not PROCESS_FOLDER.fullmatch(op.name) for op in _subfolders(folder, OP_FOLDER))
    )


def _subfolders(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            named = (entry for entry in entries if pattern.fullmatch(entry.name))
            return [Path(entry) for entry in named if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
