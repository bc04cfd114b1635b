"""The files of a tuned model's folder. Nothing here imports torch."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opscope.errors import InputError

FORMAT_NAME, FORMAT_VERSION = "opscope-tuned", 1
JOURNAL_FORMAT = "opscope-search", 1
MANIFEST, PLAN, JOURNAL = "tuning.json", "plan.yaml", "search.json"
# Not model.safetensors, which transformers would load as a float model that lacks its weights.
TENSORS = "tuned.safetensors"
DAMAGED = "copy the folder again, or tune again"
# The tuned model was checked with these as they were; the others are the user's to edit.
_SEALED = (TENSORS, "config.json")


def is_tuned(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.isfile(Path(folder, name).expanduser()) for name in (MANIFEST, TENSORS))  # noqa: PTH113


def read_versioned(file: Path, name: str, version: int, fix: str) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{file}: cannot be read ({reason}); {fix}") from None
    found = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(found, int) or content.get("format") != name:
        raise InputError(f"{file}: it is not a file of the format {name}; {fix}")
    if found > version:
        raise InputError(
            f"{file}: it has format version {found}, and this opscope reads up to {version}; "
            "upgrade opscope"
        )
    return dict(content)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not is_tuned(folder):
        problem = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        if (folder / JOURNAL).is_file():
            problem = "its search did not finish; run the same tuning again to resume it"
        raise InputError(
            f"{folder}: not a tuned model, as {problem}; give a folder that tune saved"
        )
    return read_versioned(folder / MANIFEST, FORMAT_NAME, FORMAT_VERSION, DAMAGED)


def describe_files(folder: Path) -> dict[str, str | None]:
    """Name each file, with the checksum of those that may not change."""
    files = sorted(file for file in folder.iterdir() if file.is_file())
    return {file.name: _checksum(file) if file.name in _SEALED else None for file in files}


def check_files(folder: Path, manifest: dict[str, Any]) -> None:
    files = manifest.get("files")
    if not isinstance(files, dict) or not files.get(TENSORS) or PLAN not in files:
        raise InputError(f"{folder / MANIFEST}: its list of files is damaged; {DAMAGED}")
    for name, checksum in files.items():
        if not os.path.isfile(file := folder / name):  # noqa: PTH113  It never raises.
            raise InputError(f"{file}: the file is missing; {DAMAGED}")
        if name in _SEALED and _checksum(file) != checksum:
            raise InputError(f"{file}: it is not as it was saved, by its checksum; {DAMAGED}")


def _checksum(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}); {DAMAGED}") from None


def check_free(folder: Path, force: bool, names: tuple[str, ...] = ()) -> list[Path]:
    """Return the files that a save would replace, or raise if it may not."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file; give a folder to save the tuned model in")
    ours = []
    if (folder / MANIFEST).exists():
        files = read_manifest(folder).get("files")
        if not force:
            raise InputError(
                f"{folder}: already holds a tuned model; choose another folder, "
                "or replace it with --force (force=True in Python)"
            )
        listed = files if isinstance(files, dict) else {}
        ours = [file for file in folder.iterdir() if file.name in (MANIFEST, *listed)]
    for name in (TENSORS, PLAN, *names):
        if os.path.lexists(folder / name) and folder / name not in ours:
            raise InputError(
                f'{folder}: "{name}" is there and is not part of a tuned model; '
                "choose another folder"
            )
    return ours


@contextlib.contextmanager
def writable(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write here ({error.strerror or error}); choose another folder"
        ) from error


@contextlib.contextmanager
def staged(folder: Path, force: bool) -> Iterator[Path]:
    """Yield a folder to fill. What was there before is replaced only once that has gone well."""
    check_free(folder, force)
    with writable(folder), tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        yield Path(name)
        files = sorted(Path(name).iterdir(), key=lambda file: file.name != MANIFEST)
        for file in check_free(folder, force, tuple(file.name for file in files)):
            file.unlink()
        # The manifest goes first: it makes the others ours to replace, and tells if any is missing.
        for file in files:
            file.replace(folder / file.name)
