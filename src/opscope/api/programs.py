"""Runs a user's script or module in this process, as `python` would."""

import concurrent.futures.thread  # noqa: F401  It cannot be imported once threads have shut down.
import importlib.util
import runpy
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from opscope.errors import InputError


@dataclass(frozen=True)
class Program:
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def words(self) -> list[str]:
        return [*(["-m"] if self.is_module else []), self.name, *self.arguments]

    def check(self) -> None:
        if not self.is_module:
            if not Path(self.name).is_file():
                raise InputError(f"{self.name}: no such script; give a Python file, or --model ID")
            return
        self._set_path()
        # Only the top package: looking for more would run it.
        package = self.name.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise InputError(f'-m: no module "{self.name}"; install it, or run from its folder')

    def run(self) -> int:
        """Return its exit code, once its threads have ended too."""
        self._set_path()
        sys.argv = [self.name, *self.arguments]
        try:
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.name, run_name="__main__")
            code = 0
        except SystemExit as exit:
            code = _exit_code(exit)
        except BaseException as error:
            error = error.with_traceback(_without_our_frames(error.__traceback__))
            sys.excepthook(type(error), error, error.__traceback__)
            code = 130 if isinstance(error, KeyboardInterrupt) else 1
        try:
            threading._shutdown()  # type: ignore[attr-defined]  # What Python itself does next.
        except KeyboardInterrupt:
            return 130
        return code

    def _set_path(self) -> None:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path.cwd() if self.is_module else Path(self.name).resolve().parent)


def _exit_code(exit: SystemExit) -> int:
    if exit.code is None or isinstance(exit.code, int):
        return exit.code or 0
    print(exit.code, file=sys.stderr)
    return 1


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
