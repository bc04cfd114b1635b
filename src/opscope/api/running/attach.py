"""Records a program that knows nothing of opscope, and the Python processes that it starts.

Every Python process of a loaded shell imports this, so it must stay cheap until torch is imported.
"""

import atexit
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from opscope.messages import say
from opscope.store.naming import RUNS_FOLDER, new_folder_name

if TYPE_CHECKING:
    from opscope.api.running.options import Options
    from opscope.ops.roots import Roots
    from opscope.store.recording import Recording

SHELL_FOLDER = Path(__file__).parents[2] / "shell"
# The run that a process and all its descendants share, and their options as JSON.
_RUN, _OPTIONS = "OPSCOPE_RUN", "OPSCOPE_OPTIONS"


class AnySession(Protocol):
    """What records one kind of run."""

    recording: "Recording"

    def __init__(self, roots: "Roots", folder: Path, options: "Options") -> None: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...


_SESSIONS = {
    "dump": ("opscope.api.dumps.session", "Session"),
    "inspect": ("opscope.api.inspections.session", "ProgramSession"),
    "profile": ("opscope.api.profiles.profiling", "ProfileSession"),
    "rules": ("opscope.api.rules.session", "RulesSession"),
    "harm": ("opscope.api.harms.session", "HarmSession"),
    "workload": ("opscope.api.workloads.session", "WorkloadSession"),
}


class Attachment:
    """Starts a session once the program has imported torch, in the way that it chose to."""

    def __init__(self, folder: Path, make_options: Callable[[], "Options"]) -> None:
        self._session: AnySession | None = None
        self._folder, self._make_options = folder, make_options
        self._searching = False
        if "torch" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, self)
        atexit.register(self.stop)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._start()

            loader.exec_module = execute_and_start
        return spec

    def stop(self) -> None:
        self._stop_waiting()
        atexit.unregister(self.stop)
        if self._session is not None:
            self._session.stop()
            _renew_interrupt()

    def _stop_waiting(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _start(self) -> None:
        self._stop_waiting()
        try:
            from opscope.ops.roots import DiscoveredRoots

            options = self._make_options()
            roots = DiscoveredRoots(options.root)
            home, name = _SESSIONS[options.kind]
            session_type: type[AnySession] = getattr(importlib.import_module(home), name)
            self._session = session_type(roots, self._folder, options)
            self._session.start()
            if options.until_nan:
                from opscope.api.dumps.halting import mute_aftermath

                mute_aftermath(self._folder)
        except Exception as fault:
            say(f"this process cannot be recorded, and runs on: {fault}")


def _renew_interrupt() -> None:
    """Python 3.11 forgets that Ctrl-C ended the program if any `exec` follows, as in an import.

    It would exit with 1, and not by SIGINT. An `exec` that is interrupted reminds it.
    """
    is_interactive = hasattr(sys, "ps1")
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not is_interactive:
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


_inherited: Attachment | None = None


def environment_for(folder: Path, options: "Options") -> dict[str, str]:
    """Return the environment in which a Python process, and all that it starts, is recorded."""
    site = str(SHELL_FOLDER / "site")
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != site]
    ours = {_RUN: str(folder), _OPTIONS: options.to_json()}
    return {**os.environ, **ours, "PYTHONPATH": os.pathsep.join([site, *others])}


def attach_from_environment() -> None:
    """Called as Python starts, by shell/site/sitecustomize.py."""
    global _inherited
    output = os.environ.get("OPSCOPE_DUMP_OUTPUT")
    if _RUN not in os.environ and output:
        name = f"{new_folder_name('dump', Path(sys.argv[0]).name.strip('-'))}-{os.getpid()}"
        os.environ[_RUN] = str(Path(output, RUNS_FOLDER, name))
    if _RUN in os.environ:
        environment = dict(os.environ)
        _inherited = Attachment(Path(environment[_RUN]), lambda: _options_in(environment))


def detach_inherited() -> None:
    """The `opscope` command records what it is told to, even in a loaded shell."""
    if _inherited is not None:
        _inherited.stop()


def _options_in(environment: dict[str, str]) -> "Options":
    from opscope.api.running.options import Options, parse_size

    if _OPTIONS in environment:
        return Options.from_json(environment[_OPTIONS])
    return Options(
        config=environment["OPSCOPE_DUMP_CONFIG"],
        format="atb" if environment.get("OPSCOPE_DUMP_FORMAT") == "atb" else "opscope",
        atb_folder=environment["OPSCOPE_DUMP_OUTPUT"],
        max_bytes=parse_size(environment.get("OPSCOPE_DUMP_MAX_SIZE") or None),
    )
