"""What a search has measured so far, kept on disk so that it can go on after an interruption."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from opscope.errors import InputError
from opscope.store.manifest import write_json
from opscope.tuning.evidence import Evidence
from opscope.tuning.folder import JOURNAL, JOURNAL_FORMAT, read_versioned, writable
from opscope.tuning.ladder import Plan
from opscope.tuning.menus import Menu
from opscope.tuning.outcome import SoFar

FORMAT_NAME, FORMAT_VERSION = JOURNAL_FORMAT
_FIX = f"choose another folder, or start again with --force (in Python, delete {JOURNAL})"


@dataclass
class Trial:
    plan: Plan
    screened: Evidence
    seconds: float
    # On all rows, for a plan that the search put forward.
    confirmed: Evidence | None = None


@dataclass
class State:
    # Of each thing that the measurements depend on: model, data, goal, ...
    fingerprints: dict[str, str]
    menus: list[Menu] = field(default_factory=list)
    other_ns: float | None = None
    trials: list[Trial] = field(default_factory=list)
    # For `report`, which has no model to work it out from.
    so_far: SoFar | None = None


_ADAPTER = TypeAdapter(State)


class Journal:
    """Without a folder it remembers nothing."""

    def __init__(self, folder: Path | None, fingerprints: dict[str, str], force: bool) -> None:
        self._folder, self._force = folder, force
        self.state = State(dict(fingerprints))
        if folder is not None and (folder / JOURNAL).exists():
            try:
                self.state = _read(folder / JOURNAL)
            except InputError:
                if not force:
                    raise
        self.expect(fingerprints)
        self.resumed_trials = len(self.state.trials)

    def expect(self, fingerprints: dict[str, str]) -> None:
        """Refuse a state that was measured on anything else."""
        known = self.state.fingerprints
        if stale := [name for name, ours in fingerprints.items() if known.get(name, ours) != ours]:
            if self.state.menus and not self._force:
                raise InputError(
                    f"{self._folder}: its unfinished search differs in the "
                    f"{' and the '.join(stale)}; {_FIX}"
                )
            self.state, self.resumed_trials = State(known), 0
        known |= fingerprints

    def write(self) -> None:
        if self._folder is not None:
            header = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION}
            with writable(self._folder):
                write_json(self._folder / JOURNAL, header | _ADAPTER.dump_python(self.state))


def can_resume(folder: Path, fingerprints: dict[str, str]) -> bool:
    try:
        return fingerprints.items() <= _read(folder / JOURNAL).fingerprints.items()
    except InputError:
        return False


def _read(file: Path) -> State:
    try:
        state = _ADAPTER.validate_python(read_versioned(file, FORMAT_NAME, FORMAT_VERSION, _FIX))
    except ValidationError:
        raise InputError(f"{file}: it is damaged; {_FIX}") from None
    sizes = [len(menu.options) for menu in state.menus]
    for plan in (trial.plan for trial in state.trials):
        if len(plan) != len(sizes) or not all(0 <= n < m for n, m in zip(plan, sizes, strict=True)):
            raise InputError(f"{file}: it is damaged; {_FIX}")
    return state


def fingerprint(things: Iterable[Any]) -> str:
    """A checksum of tensors by their values, and of anything else by its text."""
    crc = 0
    for thing in things:
        if isinstance(thing, Tensor) and _has_plain_bytes(thing):
            crc = zlib.crc32(f"{thing.dtype}{list(thing.shape)}".encode(), crc)
            crc = zlib.crc32(
                thing.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, crc
            )
        else:
            crc = zlib.crc32(repr(thing).encode(), crc)
    return f"{crc:08x}"


def _has_plain_bytes(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and tensor.numel() > 0 and not is_special
