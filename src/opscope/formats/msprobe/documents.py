"""Reads the three JSON files of a step, each as far as it is whole."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from opscope.errors import InputError
from opscope.inputs.text import read_text, without_fence
from opscope.inputs.words import shown
from opscope.messages import counted

_MAX_BYTES = 4_000_000_000
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_FRAME = re.compile(r"File (.+?), line ([0-9]+), in ([^,\s]*)")
_LIBRARY = re.compile(r"[/\\](?:(?:site|dist)-packages[/\\](?:torch|msprobe)|torch[/\\]nn)[/\\]")


class Stack(NamedTuple):
    source: str | None
    is_recompute: bool


class Documents:
    def __init__(self, file: Path) -> None:
        self.damage: list[str] = []
        self.notices: list[str] = []
        self.entries = self._read_entries(file)
        construct = self._read_beside(file, "construct.json")
        # Under Megatron, a parent comes with the number of its micro-batch.
        parents = {k: v[0] if isinstance(v, list) and v else v for k, v in construct.items()}
        self.parents = {k: v if isinstance(v, str) else None for k, v in parents.items()}
        self.stacks = _stacks(self._read_beside(file, "stack.json"))

    def _read_entries(self, file: Path) -> dict[str, Any]:
        content, fault = _read_object(file)
        entries = content.get("data")
        if fault and not (isinstance(entries, dict) and entries):
            raise InputError(f"{fault}, before its first entry ends; dump it again")
        if not isinstance(entries, dict):
            raise InputError(f'{file}: has no "data" object; give the dump.json that msProbe wrote')
        if (framework := content.get("framework") or "pytorch") != "pytorch":
            raise InputError(
                f'{file}: "framework" is {shown(str(framework))}; give a dump of a PyTorch model'
            )
        if fault:
            self.damage.append(f"{fault}; the {counted(len(entries), 'op')} before that were read")
        if "task" in list(content)[list(content).index("data") :]:
            self.notices.append(
                f"{file}: its keys have been reordered, which loses the order of ops and "
                "arguments; give the file as msProbe wrote it"
            )
        return entries

    def _read_beside(self, dump: Path, name: str) -> dict[str, Any]:
        file = dump.with_name(name)
        if not os.path.lexists(file):
            return {}
        try:
            content, fault = _read_object(file)
        except InputError as error:
            self.damage.append(f"{error} (the dump was read without it)")
            return {}
        if fault:
            self.damage.append(f"{fault}; what comes before that was read")
        return content


def _read_object(file: Path) -> tuple[dict[str, Any], str | None]:
    """Return the members that are whole and, if there were more, what is wrong."""
    text = without_fence(read_text(file, _MAX_BYTES))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = f":{error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        return _whole_members(text, 0), f"{file}{line}: cut off, or not JSON from here on"
    if not isinstance(content, dict):
        raise InputError(f"{file}: not a JSON object; give the file that msProbe wrote")
    return content, None


def _whole_members(text: str, position: int) -> dict[str, Any]:
    members: dict[str, Any] = {}
    decoder, is_outermost = json.JSONDecoder(), position == 0
    while key := _KEY.match(text, position):
        try:
            members[json.loads(key[1])], position = decoder.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            if is_outermost and key[1] == '"data"':
                members["data"] = _whole_members(text, key.end())
            break
    return members


def _stacks(content: dict[str, Any]) -> dict[str, Stack]:
    stacks: dict[str, Stack] = {}
    for key, value in content.items():
        match value:
            case [list(names), list(frames)]:
                stack = _stack(frames)
                stacks |= {name: stack for name in names if isinstance(name, str)}
            case list(frames):  # Older versions repeat the frames for each op.
                stacks[key] = _stack(frames)
    return stacks


def _stack(texts: list[Any]) -> Stack:
    found = (_FRAME.match(text) for text in texts if isinstance(text, str))
    frames = [frame.groups() for frame in found if frame]
    sources = (f"{file}:{line}" for file, line, _ in frames if not _LIBRARY.search(file))
    return Stack(
        source=next(sources, None),
        # Nothing else marks a forward that a checkpoint runs again.
        is_recompute=any(
            function == "recompute_fn" or (function == "backward" and "checkpoint" in file)
            for file, _, function in frames
        ),
    )
