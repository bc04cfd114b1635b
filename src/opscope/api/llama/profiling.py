"""Profiles a program that uses ggml, such as llama-cli, through libopscope_ggml.so."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from opscope.api.llama.preloading import (
    check_executable,
    mentions,
    nothing_recorded,
    preload_library,
    run_preloaded,
)
from opscope.api.llama.spools import SpoolSettings, convert_spools, spooling
from opscope.api.running.executables import Executable
from opscope.api.running.targets import Recorded
from opscope.errors import InputError
from opscope.messages import say, shell_line
from opscope.ops.selector import parse_selectors
from opscope.store.folder import create_run
from opscope.timing.choice import Wanted

_THREAD_FLAGS = ("-t", "--threads", "-tb", "--threads-batch")
_CAP_VARIABLE, _METHOD_VARIABLE = "OPSCOPE_GGML_MAX_BYTES", "OPSCOPE_GGML_TIMING"
# About twenty million events, whose tables take ten times as much while they are being written.
_DEFAULT_CAP_BYTES = 10**9


def record_profile(
    target: Executable,
    out: Path | None,
    force: bool,
    only: tuple[str, ...] = (),
    threads: int | None = None,
    warm_up: int | None = None,
) -> Recorded:
    """`warm_up` is a count of first rounds; by default, they are llama.cpp's own warm-up."""
    check_executable(target)
    library = preload_library()
    Wanted(parse_selectors(only))  # It refuses bad ones, before the long wait for a model.
    variables = _checked_variables()
    if threads is not None:
        target = _with_threads(target, threads)
        variables["LLAMA_ARG_THREADS"] = str(threads)  # This reaches through a script.

    is_new = out is None or not out.exists()
    folder = create_run(out, "profile", target.words[0], force)
    settings = SpoolSettings(list(only), threads, warm_up)
    with spooling(folder, settings) as spools, _sparing_one_interrupt():
        code = run_preloaded(target, library, variables | {"OPSCOPE_GGML_SPOOL": str(spools)})
        is_empty = not any(spools.glob("*.spool"))
        unmatched = convert_spools(folder, settings, _ending(target, code))
    if is_empty and not code:
        if is_new:
            shutil.rmtree(folder)
        raise InputError(nothing_recorded(target, code))
    for problem in [nothing_recorded(target, code)] if is_empty else unmatched:
        say(problem)
    return Recorded(folder, shell_line(*target.words), code or (2 if unmatched else 0))


@contextlib.contextmanager
def _sparing_one_interrupt() -> Iterator[None]:
    """People end llama.cpp with several Ctrl-Cs, and one too many must not cost them the run."""

    def warn(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        say("writing the run's tables; press Ctrl-C again to lose the rounds not yet written")

    previous = signal.signal(signal.SIGINT, warn)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _checked_variables() -> dict[str, str]:
    if (method := os.environ.get(_METHOD_VARIABLE, "")) not in ("", "hooks", "callback"):
        raise InputError(f'{_METHOD_VARIABLE} is "{method}"; set it to hooks or callback')
    cap = os.environ.get(_CAP_VARIABLE) or str(_DEFAULT_CAP_BYTES)
    if not (cap.isascii() and cap.isdecimal()):
        raise InputError(f'{_CAP_VARIABLE} is "{cap}"; give a number of bytes, as 5000000000')
    return {_CAP_VARIABLE: cap}


def _with_threads(target: Executable, threads: int) -> Executable:
    """Give -t to the first of llama.cpp's programs in the command, which may follow `taskset`."""
    words = target.words
    position = next((n for n, word in enumerate(words) if _takes_threads(word)), None)
    if position is None:
        return target
    kept = []
    arguments = iter(words[position + 1 :])
    for word in arguments:
        if word in _THREAD_FLAGS:  # llama-bench would run both counts.
            say(f"--threads {threads} replaces the program's {word} {next(arguments, '')}")
        else:
            kept.append(word)
    # Last, since a subcommand has to come first.
    return Executable([*words[: position + 1], *kept, "-t", str(threads)])


def _takes_threads(word: str) -> bool:
    file = shutil.which(word)
    if file is None:
        return False
    has_flag = mentions(Path(file), b"--threads") and mentions(Path(file), b"libllama")
    return has_flag or mentions(Path(file), b"libllama-")  # which parses the flags for it


def _ending(target: Executable, code: int) -> str | None:
    with contextlib.suppress(ValueError):
        return f"{target.words[0]} was ended by {signal.Signals(code - 128).name}"
    return None
