"""The fastest arithmetic and memory reads of the machine that a profile was recorded on."""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from opscope.errors import InputError
from opscope.messages import say
from opscope.store.folder import locked
from opscope.store.manifest import MANIFEST, describe_hardware, read_json, read_manifest, write_json
from opscope.store.run import RunFolder
from opscope.timing.passes import Rounds

MAX_THREADS = 1024
_KEY = "machine_peaks"
# Peaks that were measured while other programs had the cores are too low to keep for long.
_QUIET_KEPT_SECONDS, _BUSY_KEPT_SECONDS = 7 * 86400, 600
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


class Peaks(NamedTuple):
    flops_per_s: float
    bytes_per_s: float
    was_busy: bool


def peaks_of(store: RunFolder, threads: int) -> Peaks | None:
    try:
        stored = store.manifest[_KEY][str(threads)]
        rates = float(stored["flops_per_s"]), float(stored["bytes_per_s"])
    except (KeyError, TypeError, ValueError):
        return None
    return Peaks(*rates, bool(stored.get("was_busy"))) if min(rates) > 0 else None


def store_peaks(folder: Path) -> None:
    """Put this machine's peaks, at the run's thread counts, in a run just recorded on it."""
    try:
        store = RunFolder(folder)
        counts = [n for n in Rounds(store).thread_counts() if peaks_of(store, n) is None]
        if not counts:
            return
        found = _peaks_for(counts)
        with locked(folder):
            manifest = read_manifest(folder)
            write_json(folder / MANIFEST, manifest | {_KEY: manifest.get(_KEY, {}) | found})
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        say(f"this machine's peaks could not be measured or stored ({error}); rates stand alone")


def _peaks_for(counts: list[int]) -> dict[str, Any]:
    file, cached = _cache_file(), {}
    with contextlib.suppress(InputError):
        cached = {count: entry for count, entry in read_json(file).items() if _is_fresh(entry)}
    if missing := [str(count) for count in counts if str(count) not in cached]:
        cached |= _measure(missing)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, cached)
    return {str(count): cached[str(count)] for count in counts}


def _is_fresh(entry: Any) -> bool:
    try:
        kept = _BUSY_KEPT_SECONDS if entry["was_busy"] else _QUIET_KEPT_SECONDS
        return bool(0 <= time.time() - entry["time"] < kept)
    except (KeyError, TypeError):
        return False


def _cache_file() -> Path:
    # A home folder may be shared by a cluster, and a job may be held to some of the cores.
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    machine = json.dumps([platform.node(), describe_hardware()["cpu"], cores])
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "opscope", f"peaks-{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json")


def _measure(counts: list[str]) -> dict[str, Any]:
    # In a process of its own, since BLAS takes its thread count as it is loaded.
    done = subprocess.run(
        [sys.executable, "-P", str(Path(__file__).with_name("peak_probe.py")), *counts],
        env=os.environ | dict.fromkeys(_BLAS_THREADS, "1"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=60,
    )
    return dict(json.loads(done.stdout.splitlines()[-1]))
