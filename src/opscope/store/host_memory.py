"""How much memory this machine has."""

import os
from pathlib import Path

_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
)


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_host_bytes() -> int:
    """Return what this machine can give without swapping, and this container may take."""
    limits = [_field(Path("/proc/meminfo"), "MemAvailable:") * 1024 or 1 << 62]
    for limit, statistics, used in _CGROUP_FILES:
        text = Path(limit).read_text().strip() if Path(limit).exists() else ""
        if text.isdecimal():
            limits.append(int(text) - _field(Path(statistics), used))
    return min(limits)


def _field(file: Path, name: str) -> int:
    rows = map(str.split, file.read_text().splitlines()) if file.exists() else ()
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
