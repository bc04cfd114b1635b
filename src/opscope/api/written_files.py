"""Writing an exported file without harming what is there."""

import contextlib
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from opscope.errors import InputError


def check_replaceable(file: Path, force: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file}: is a folder; give the name of a file")
    if file.is_file() and not force:
        raise InputError(f"{file}: it exists already; add --force to replace it")


def is_link_or_pipe(file: Path) -> bool:
    return file.is_symlink() or (file.exists() and not file.is_file())


@contextlib.contextmanager
def written_whole(file: Path) -> Iterator[IO[bytes]]:
    """An export that fails leaves what was there. A link or a pipe is written to as it is."""
    is_special = is_link_or_pipe(file)
    partial = file if is_special else file.with_name(f".{file.name}.{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(partial, "wb", 1) if file.suffix == ".gz" else partial.open("wb") as stream:
            yield cast(IO[bytes], stream)
        if not is_special:
            partial.replace(file)
    except OSError as error:
        raise InputError(
            f"{file}: cannot be written ({error.strerror}); choose another place"
        ) from error
    finally:
        if not is_special:
            with contextlib.suppress(OSError):
                partial.unlink()
