"""Runs a program that uses ggml with one of our libraries preloaded."""

import mmap
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from opscope.api.running.executables import Executable
from opscope.api.running.programs import supervise
from opscope.errors import InputError
from opscope.messages import shell_line

_PT_INTERP = 3
_CPU_BACKEND_TEXT = b"cplan->n_threads > 0"  # An assertion, so stripping leaves it in.
_SHARED_BUILD = (
    "use a build with shared libraries, as conda-forge's, or build with -DBUILD_SHARED_LIBS=ON"
)


def preload_library(name: str = "opscope_ggml") -> Path:
    if sys.platform != "linux":
        raise InputError(f"llama.cpp can be recorded on Linux only, and this is {sys.platform}")
    # An editable install keeps what is compiled apart from the sources.
    from opscope.kernels import _native

    file = Path(_native.__file__).with_name(f"lib{name}.so")
    if not file.is_file():
        raise InputError(f"{file}: is missing; install opscope again")
    return file


def check_executable(target: Executable) -> Path:
    """Return the program's file, or refuse one that nothing can be preloaded into.

    One without ggml passes: it may load it later, as Python does, or start another program.
    """
    name = target.words[0]
    if name.lower().endswith(".gguf"):
        raise InputError(
            f"{name}: is a model; give a program that runs it, as in: "
            f"-- llama-cli -m {shell_line(name)} -p Hi -n 32 --single-turn"
        )
    found = shutil.which(name)
    if found is None:
        if Path(name).is_file() and os.sep in name:
            raise InputError(f"{name}: is not executable; allow that with chmod +x")
        raise InputError(f"{name}: no such program; give its path, or put its folder on the PATH")
    file = Path(found)
    if _is_static(file):
        raise InputError(
            f"{name}: is a static binary, into which no library can be preloaded; {_SHARED_BUILD}"
        )
    if mentions(file, _CPU_BACKEND_TEXT):
        raise InputError(
            f"{name}: has ggml linked in statically, where its calls cannot be seen; "
            f"{_SHARED_BUILD}"
        )
    return file


def run_preloaded(target: Executable, library: Path, variables: Mapping[str, str]) -> int:
    """Return the exit code, which as in a shell is 128 plus any signal that ended the program."""
    with tempfile.TemporaryDirectory(prefix="opscope-") as links:
        if {" ", ":"} & set(str(library)):  # LD_PRELOAD splits at these, and has no escape.
            Path(links, library.name).symlink_to(library)
            library = Path(links, library.name)
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()
        try:
            return supervise(target.words, {**os.environ, **variables, "LD_PRELOAD": preloaded})
        except OSError as error:
            raise InputError(
                f"{target.words[0]}: cannot be started ({error.strerror}); "
                "give a program for this machine, or a script that begins with #!"
            ) from None


def nothing_recorded(target: Executable, code: int) -> str:
    """Explain why a program that has ended computed no graph."""
    name = target.words[0]
    file = Path(shutil.which(name) or name)
    if mentions(file, b"libggml") or mentions(file, b"libllama"):
        ending = f"ended with code {code}" if code else "ended"
        return f"{name}: {ending} before it computed any graph; see that it runs a model on its own"
    return (
        f"{name}: has no ggml in it, and nothing that it loaded or started computed a ggml graph; "
        "give one of llama.cpp's programs, as in: -- llama-cli -m model.gguf"
    )


def mentions(file: Path, text: bytes) -> bool:
    try:
        with file.open("rb") as source, mmap.mmap(source.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(text) >= 0
    except (OSError, ValueError):
        return False


def _is_static(file: Path) -> bool:
    """Say whether it is a 64-bit ELF file that asks for no dynamic loader."""
    try:
        with file.open("rb") as source:
            header = source.read(64)
            if not header.startswith(b"\x7fELF\x02"):
                return False
            offset, size, count = struct.unpack_from("=Q14xHH", header, 32)
            source.seek(offset)
            kinds = [struct.unpack_from("=I", source.read(size))[0] for _ in range(count)]
    except (OSError, ValueError, struct.error):
        return False
    return _PT_INTERP not in kinds
