"""The JSON files that describe a run and each of its ranks."""

import json
import os
import platform
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from opscope.errors import InputError
from opscope.kernels.isa import chosen_isa
from opscope.store.schema import FORMAT_NAME, FORMAT_VERSION, SCHEMAS

MANIFEST = "manifest.json"


def new_manifest(kind: str, launch: str | None) -> dict[str, Any]:
    return {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "launch": launch,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "versions": {"python": platform.python_version(), **_package_versions()},
        "hardware": describe_hardware(),
        "numbers": {name: schema.metadata[b"numbers"].decode() for name, schema in SCHEMAS.items()},
        "model": [],
    }


def _package_versions() -> dict[str, str]:
    versions = {}
    for package in ("opscope", "torch", "transformers"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe_hardware() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "cpu": next(names, platform.machine()),
        "cores": os.cpu_count(),
        "isa": chosen_isa(),
    }


def write_json(file: Path, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that a reader or a kill never meets half of it."""
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(content), encoding="utf-8")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: cannot be read ({error}); copy the run again") from error
    if not isinstance(content, dict):
        raise InputError(f"{file}: opscope did not write this file; give the folder of a run")
    return content


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        problem = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise InputError(f"{folder}: not a run, as {problem}; give a folder that opscope wrote")
    manifest = read_json(file)
    if manifest.get("format") != FORMAT_NAME:
        raise InputError(f"{file}: opscope did not write this file; give the folder of a run")
    version = manifest.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{file}: the run has format version {version}, and this opscope reads up to "
            f"{FORMAT_VERSION}; upgrade opscope"
        )
    if damaged := damaged_fields(manifest):
        raise InputError(f'{file}: "{damaged[0]}" is damaged; copy the run again')
    return manifest


def damaged_fields(manifest: dict[str, Any]) -> list[str]:
    command = manifest.get("command", [])
    is_command = isinstance(command, list) and all(isinstance(word, str) for word in command)
    mappings = ("versions", "hardware", "numbers")
    damaged = [key for key in mappings if not isinstance(manifest.get(key, {}), dict)]
    return damaged if is_command else ["command", *damaged]
