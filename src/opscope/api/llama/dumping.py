"""`opscope dump -- llama-cli ...`."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

from opscope.api.llama.preloading import (
    check_executable,
    nothing_recorded,
    preload_library,
    run_preloaded,
)
from opscope.api.running.executables import Executable
from opscope.api.running.options import Options
from opscope.api.running.prepare import check_options
from opscope.api.running.targets import Recorded
from opscope.errors import InputError
from opscope.formats.ggml.dump import GraphDump
from opscope.formats.ggml.dump_wire import Wire
from opscope.messages import say, shell_line
from opscope.ops.selection import Selection
from opscope.store.folder import create_run
from opscope.store.recording import Recording

_CREDENTIALS = struct.Struct("=iII")


def record_dump(target: Executable, out: Path | None, options: Options, force: bool) -> Recorded:
    _refuse_what_needs_pytorch(options)
    library = preload_library("opscope_ggml_dump")
    check_executable(target)
    check_options(options)
    is_new = out is None or not out.exists()
    folder = create_run(out, "dump", Path(target.words[0]).name, force)

    settings = options.settings()
    recording = Recording(folder, "dump", options.max_bytes)
    selection = Selection(settings.selectors, settings.depth, with_children=False)
    dump = GraphDump(recording, selection, json.loads(settings.to_json()))
    try:
        with _listening(dump, recording) as address:
            code = run_preloaded(target, library, {"OPSCOPE_GGML_DUMP": address})
        problems = [] if dump.graphs else [nothing_recorded(target, code)]
        if dump.graphs and not recording.ended:
            recording.set_unmatched(unmatched := dump.unmatched())
            problems += unmatched.values()
    finally:
        recording.close("stopped" if dump.is_cut_short else "complete")
    if not dump.graphs and not code:
        if is_new:
            shutil.rmtree(folder)
        raise InputError(problems[0])
    for problem in problems:
        say(problem)
    return Recorded(folder, shell_line(*target.words), code or (2 if problems else 0))


def _refuse_what_needs_pytorch(options: Options) -> None:
    reasons = {
        "--backward": (options.settings().backward, "it computes no gradients"),
        "--until-nan": (options.until_nan, "--depth kernel names its first node with a NaN"),
        "--config": (options.config is not None, "use --task, --depth and --only"),
        "--root": (options.root is not None, "the first model that it runs is recorded"),
        "--format": (options.format != "opscope", "convert the run with opscope export"),
    }
    for flag, (is_given, reason) in reasons.items():
        if is_given:
            raise InputError(f"{flag} is for PyTorch; leave it out for llama.cpp: {reason}")


@contextlib.contextmanager
def _listening(dump: GraphDump, recording: Recording) -> Iterator[str]:
    """Record graphs in the background, one at a time; the program waits for each to be read."""
    address = f"opscope-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"\0{address}")
        server.listen()
        thread = threading.Thread(target=_serve, args=(server, dump, recording), daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


def _serve(server: socket.socket, dump: GraphDump, recording: Recording) -> None:
    while True:
        try:
            connection, _ = server.accept()
        except OSError:
            return
        with connection:
            # Such an address has no permissions, so any user of this machine could connect.
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if recording.ended or _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                continue
            try:
                dump.record(Wire(connection))
            except Exception as error:  # The program runs on, whatever has gone wrong here.
                recording.abort(error)
