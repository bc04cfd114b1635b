"""Where a run came from, as every section says it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opscope.messages import shell_line
from opscope.store.run import RunFolder


def origin_facts(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Another tool's files have few of these, or none."""
    hardware = manifest.get("hardware") or {}
    cores = f", {hardware['cores']} cores" if hardware.get("cores") else ""
    facts = {
        "Made": str(manifest.get("created") or "").replace("T", " ").replace("+00:00", " UTC"),
        "On": f"{hardware.get('cpu') or ''}{cores}",
        "By": _command(manifest.get("command") or []),
    }
    return [(label, value) for label, value in facts.items() if value]


def notices_of(store: RunFolder) -> list[str]:
    cut = "The recording did not finish, or is damaged; this is what could be read of it."
    return [*([] if store.is_whole() else [cut]), *store.notices()]


def _command(words: list[str]) -> str:
    """The interpreter's path, and that of our own script, tell the reader nothing."""
    # torchrun adds the -u.
    for start in (["-m", "opscope"], ["-u", "-m", "opscope"]):
        if words[1 : len(start) + 1] == start:
            return shell_line(*words[len(start) :])
    if len(words) > 1 and Path(words[1]).name == "opscope":
        return shell_line("opscope", *words[2:])
    return shell_line(Path(words[0]).name, *words[1:]) if words else ""
