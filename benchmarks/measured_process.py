"""A command's wall time and peak resident memory, under an optional limit. Linux only.

The command is started by this file, run as a script: a child's peak starts from its parent's size,
and the benchmark that calls this holds models.
"""

import json
import resource
import subprocess
import sys
import time
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # This counts the pages of mapped files, which the limit does not.
    stdout: str
    stderr: str


def run(command: list[str], limit_bytes: int = 0) -> Usage:
    launcher = [sys.executable, __file__, str(limit_bytes), *command]
    return Usage(**json.loads(subprocess.check_output(launcher)))


def measure(command: list[str], limit_bytes: int) -> Usage:
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return Usage(seconds, peak_bytes, done.stdout, done.stderr)


if __name__ == "__main__":
    print(json.dumps(asdict(measure(sys.argv[2:], int(sys.argv[1])))))
