"""Runs a user's script or module in a Python of its own, exactly as it would run without us."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opscope.errors import InputError

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS, _GRACE_SECONDS = 0.5, 10


@dataclass(frozen=True)
class Program:
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def words(self) -> list[str]:
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]

    def check(self) -> None:
        """Refuse what cannot even start, before an earlier run is replaced for its sake."""
        if self.is_module:
            if not _module_exists(self.name):
                raise InputError(f'-m: no module "{self.name}"; install it, or run from its folder')
            return
        try:
            compile(Path(self.name).read_bytes(), self.name, "exec", dont_inherit=True)
        except OSError:
            raise InputError(
                f"{self.name}: no such script; give a Python file, or --model ID"
            ) from None
        except (SyntaxError, ValueError) as error:
            raise InputError(
                f"{self.name}: not valid Python ({error}); mend it or, for a launcher in another "
                "language, source load.sh (see `opscope scripts`)"
            ) from None

    def run(self, environment: Mapping[str, str], is_over: Callable[[], bool] | None = None) -> int:
        """Return its exit code, which as in a shell is 128 plus any signal that ended it.

        If it lingers once `is_over()`, it is terminated.
        """
        return supervise([sys.executable, *self.words], environment, is_over)


def supervise(
    words: list[str], environment: Mapping[str, str], is_over: Callable[[], bool] | None = None
) -> int:
    """Run a command to its end, passing signals on to it, and return its exit code."""
    child = subprocess.Popen(
        words,
        env=environment,
        close_fds=False,
        preexec_fn=_die_with_parent if sys.platform == "linux" else None,
    )

    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _has_the_terminal():  # Ctrl-C reaches us both.
            child.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        if is_over is not None:
            _end_when(is_over, child)
        code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _end_when(is_over: Callable[[], bool], child: "subprocess.Popen[bytes]") -> None:
    def ends_within(seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        return child.returncode is not None

    while not ends_within(_POLL_SECONDS) and not is_over():
        pass
    for end in (child.terminate, child.kill):
        if not ends_within(_GRACE_SECONDS):
            end()


def _module_exists(name: str) -> bool:
    """Look through the files, since importing a package to look inside it would run it."""
    package, *inner = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
    spec = spec or (importlib.util.find_spec(package) if package.isidentifier() else None)
    if spec is None or not inner or len(spec.submodule_search_locations or ()) != 1:
        return spec is not None
    stem = Path(*spec.submodule_search_locations or (), *inner)
    return stem.is_dir() or any(stem.parent.glob(f"{stem.name}.*"))


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _has_the_terminal() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
