"""Starting the instances, timing them together, and noticing one that dies or stalls."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscope.errors import InputError
from opscope.messages import say, size_text
from opscope.store.host_memory import free_host_bytes
from opscope.tuning.bench.instance import Pace
from opscope.tuning.bench.results import Instance, Measurement
from opscope.tuning.bench.topology import Placement

Answer = dict[str, Any]

# An instance has stalled once it has taken this many times what is expected, and a margin.
_PATIENCE, _MARGIN_S = 20, 60.0
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# These name CPUs, and would put every instance on the same ones.
_OTHER_PINNING = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES")


class InstanceLostError(InputError):
    """It died or stalled, rather than refused its work."""


class NoRoomError(InputError):
    """So many instances do not fit in memory, though fewer may."""


class Process:
    def __init__(self, command: Sequence[str], number: int, cpus: list[int]) -> None:
        self.name = f"instance {number} (CPUs {','.join(map(str, cpus))})"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._heard = b""
        environment = {key: text for key, text in os.environ.items() if key not in _OTHER_PINNING}
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment | dict.fromkeys(_THREAD_COUNTS, str(len(cpus))),
        )

    def fileno(self) -> int:
        assert self._process.stdout is not None
        return self._process.stdout.fileno()

    def tell(self, message: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `hear` says why.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def hear(self) -> Answer | None:
        """Read what has come, and return the answer once it is whole."""
        if not (more := os.read(self.fileno(), 1 << 20)):
            raise InstanceLostError(f"{self.name} {self._cause_of_death()}")
        self._heard += more
        if not self._heard.endswith(b"\n"):
            return None
        answer: Answer = json.loads(self._heard)
        self._heard = b""
        if "error" in answer:
            raise InputError(answer["error"])
        return answer

    def said(self) -> list[str]:
        text = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")
        return text.strip().splitlines()

    def end(self) -> None:
        with self._process, self._log:
            self._process.kill()

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return "was killed, perhaps for want of memory; try fewer instances"
        how = f"died ({signal.strsignal(-code)})" if code < 0 else f"ended with code {code}"
        return ": ".join([how, *self.said()[-1:]]) + "; check that the model runs on this input"


def run_fleet(
    command: Sequence[str], settings: dict[str, Any], placement: Placement, pace: Pace
) -> Measurement:
    """`command` starts a program that calls `instance.serve`. `settings` name its precision."""
    with contextlib.ExitStack() as stack:

        def start(number: int) -> Process:
            process = Process(command, number, placement[number])
            stack.callback(process.end)
            process.tell({"cpus": placement[number], "pace": vars(pace), "settings": settings})
            return process

        # One goes ahead: it downloads the model, meets any mistake, and shows what each will need.
        start_s = time.monotonic()
        fleet = [start(0)]
        [ready] = _gather(fleet, fleet, None)
        loading_s = time.monotonic() - start_s
        for line in fleet[0].said():
            if line.startswith("opscope: "):
                say(line.removeprefix("opscope: "))
        _check_memory(len(placement), ready["private_bytes"])
        fleet += map(start, range(1, len(placement)))
        _gather(fleet, fleet[1:], loading_s)

        for process in fleet:
            process.tell("go")
        calls_s = (ready["call_s"] or loading_s) * (pace.iterations or ready["calls"])
        answers = _gather(fleet, fleet, calls_s + (0 if pace.iterations else pace.seconds))
    return _summarised(settings["precision"], ready["description"], len(placement[0]), answers)


def _gather(fleet: list[Process], asked: list[Process], expected_s: float | None) -> list[Answer]:
    """The others are watched too, as they may die meanwhile."""
    answers: dict[Process, Answer] = {}
    limit_s = None if expected_s is None else _MARGIN_S + _PATIENCE * expected_s
    start_s = time.monotonic()
    with selectors.DefaultSelector() as selector:
        for process in fleet:
            selector.register(process, selectors.EVENT_READ, process)
        while waiting := [process for process in asked if process not in answers]:
            left_s = None if limit_s is None else start_s + limit_s - time.monotonic()
            if left_s is not None and left_s <= 0:
                raise InstanceLostError(
                    f"{waiting[0].name} gave no answer in {limit_s:.0f} s; "
                    "check that nothing else holds its CPUs"
                )
            for key, _ in selector.select(None if left_s is None else min(left_s, 3600)):
                if (answer := key.data.hear()) is not None:
                    answers[key.data] = answer
    return [answers[process] for process in asked]


def _check_memory(instances: int, each_bytes: int | None) -> None:
    free_bytes = free_host_bytes()
    if each_bytes and (instances - 1) * each_bytes > free_bytes:
        raise NoRoomError(
            f"{instances} instances of {size_text(each_bytes)} each do not fit in the "
            f"{size_text(free_bytes + each_bytes)} of memory that is free; "
            f"give --instances {free_bytes // each_bytes + 1} or fewer"
        )


def _summarised(precision: str, input: str, cores: int, answers: list[Answer]) -> Measurement:
    latencies_s = np.concatenate([answer["latencies_s"] for answer in answers])
    p50_ms, p99_ms = np.percentile(latencies_s, [50, 99]) * 1000
    return Measurement(
        precision=precision,
        input=input,
        instances=len(answers),
        cores=cores,
        rows_per_s=sum(answer["rows_per_s"] for answer in answers),
        p50_ms=p50_ms,
        p99_ms=p99_ms,
        calls=len(latencies_s),
        memory_bytes=sum(answer["memory_bytes"] or 0 for answer in answers),
        by_instance=[Instance.model_validate(answer) for answer in answers],
    )
