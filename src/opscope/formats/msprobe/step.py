"""Turns one process's dump of one step into our rows."""

import os
from collections import Counter
from pathlib import Path

from opscope.errors import InputError
from opscope.formats.foreign import Row, order_of_events
from opscope.formats.msprobe import contents
from opscope.formats.msprobe.calls import Calls
from opscope.formats.msprobe.documents import Documents, Stack
from opscope.formats.msprobe.locate import StepFile
from opscope.formats.msprobe.names import GRADIENTS, Name, parse_name
from opscope.inputs.words import shown

# Ops and payloads are numbered within a rank, and each step is read without the others.
NUMBERS_PER_STEP = 10**8
PAYLOADS = "dump_tensor_data"
_NO_STACK = Stack(None, False)


class Step:
    def __init__(self, place: StepFile, rank: int) -> None:
        self._file, self._round, self._rank = place.file, place.step, rank
        documents = Documents(place.file)
        self.damage, self.notices = documents.damage, documents.notices
        self._stacks = {parse_name(text): stack for text, stack in documents.stacks.items()}
        self._entries = self._named(documents.entries)
        self._calls = Calls(self._entries, documents.parents)
        self.types = self._calls.types
        if self._calls.lacks_parents and self.types:
            self.notices.append(
                f"{place.file.with_name('construct.json')}: missing or incomplete, so some "
                "kernels are listed under the root; keep it beside dump.json"
            )

        self._rows: dict[Name, list[Row]] = {}
        self._arguments: dict[Name, str] = {}
        self._positions: dict[Name, int] = {}
        self._read_entries()
        if documents.entries and not self._rows:
            raise InputError(f"{self.damage[0]}; give the dump.json that msProbe wrote")
        self._attach_gradients()
        ops = self._number_ops()
        self.ops = list(ops.values())
        tensors = [op | row for name, op in ops.items() for row in self._rows[name]]
        self.tensors = [tensors[position] for position in order_of_events(self.ops, tensors)]
        self._number_payloads()

    def _named(self, entries: Row) -> dict[Name, Row]:
        named = {}
        for text, entry in entries.items():
            name = parse_name(text)
            if name is None or not isinstance(entry, dict):
                self.damage.append(f"{self._file}: {shown(text)} is no op, and was left out")
            else:
                named[name] = entry | {"": text}
        return named

    def _read_entries(self) -> None:
        for position, (name, entry) in enumerate(self._entries.items()):
            if name.is_wrapper:
                continue
            try:
                if name.part == "forward":
                    self._arguments[name] = contents.scalar_arguments(entry)
                    self._rows[name] = contents.forward_tensors(entry)
                elif name.part == "backward":
                    # An API's gradients are those of its last autograd node, not of its arguments.
                    forward = [] if name.module is None else self._rows.get(name.forward, [])
                    self._rows[name] = contents.backward_tensors(entry, forward)
                else:
                    self._rows[name] = contents.gradient_tensors(entry)
                self._positions[name] = position
            except contents.MalformedError as error:
                self.damage.append(f"{self._file}: {shown(entry[''])} {error}, and was left out")

    def _attach_gradients(self) -> None:
        """Give parameters' gradients to their module's first backward call of each pass."""
        modules: dict[tuple[str | None, str], list[Name]] = {}
        for name in self._rows:
            modules.setdefault((name.module, name.part), []).append(name)
        for (module, part), passes in modules.items():
            if part != GRADIENTS:
                continue
            forwards = modules.get((module, "forward"), [])
            # Some modules have no backward entry, such as one that gets only keyword arguments.
            calls = modules.get((module, "backward")) or [n.backward for n in forwards[::-1]]
            for nth, name in enumerate(passes):
                call = calls[nth * len(calls) // len(passes)] if calls else name.backward
                order = [r["name"] for r in self._rows.get(call.forward, []) if "name" in r]
                gradients = self._rows.pop(name)
                if {row["name"] for row in gradients} <= set(order):
                    gradients = [row | {"index": order.index(row["name"])} for row in gradients]
                self._rows[call] = [*gradients, *self._rows.get(call, [])]
                self._positions.setdefault(call, self._positions.pop(name))

    def _number_ops(self) -> dict[Name, Row]:
        per_step: dict[tuple[str | None, str], int] = {}
        for name in self._rows:
            per_step[name[:2]] = max(name.number + 1, per_step.get(name[:2], 0))
        calls: Counter[tuple[str, str | None, str]] = Counter()
        ops: dict[Name, Row] = {}
        for name, parent in self._calls.in_order_of_start(self._positions):
            stack = self._stacks.get(name, _NO_STACK)
            is_rerun = stack.is_recompute or self._entries.get(name, {}).get("is_recompute") is True
            path, kernel = self._calls.path(name), name.type if name.module is None else None
            phase = "recompute" if is_rerun and name.part == "forward" else name.part
            ops[name] = {
                "path": path,
                "kernel": kernel,
                "phase": phase,
                "round": self._round,
                "call": calls[path, kernel, phase],
                "rank": self._rank,
                "op": self._round * NUMBERS_PER_STEP + len(ops),
                "parent": ops[parent]["op"] if parent in ops else None,
                "type": kernel or self.types[path],
                # msProbe counts anew in each step. Take the earlier steps to have been like this.
                "execution": self._round * per_step[name[:2]] + name.number,
                "arguments": self._arguments.get(name, "{}"),
                "source": stack.source and stack.source.encode(errors="replace").decode(),
            }
            calls[path, kernel, phase] += 1
        return ops

    def _number_payloads(self) -> None:
        folder = self._file.with_name(PAYLOADS)
        present = _files_in(folder)
        stored = [(n, row) for n, row in enumerate(self.tensors) if row["file"]]
        if stored and not present:
            self.damage.append(f"{folder}: missing or empty, so there are only statistics")
            return
        for position, row in stored:
            # A name is only ever looked up in that folder, never followed as a path.
            if row["file"] in present:
                row["payload"] = self._round * NUMBERS_PER_STEP + position
            elif 0 not in row["shape"]:
                self.damage.append(f"{folder}: {shown(row['file'])} is missing; copy it again")


def _files_in(folder: Path) -> set[str]:
    try:
        with os.scandir(folder) as listing:
            return {item.name for item in listing if item.is_file()}
    except OSError:
        return set()
