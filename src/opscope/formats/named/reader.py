"""Presents named tensors as a run."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.formats.foreign import Row, foreign_manifest, foreign_record, model_tree
from opscope.formats.named.files import Listing, Stored, tensor_files
from opscope.formats.named.keys import Slot, slots_of
from opscope.formats.named.order import by_name, nested
from opscope.formats.statistics import STATISTIC_COLUMNS, with_statistics
from opscope.inputs.words import shown
from opscope.kernels.buffers import summarise_bytes
from opscope.kernels.summary import UNREAD
from opscope.messages import printable
from opscope.ops.identity import OpId
from opscope.store.run import RunFolder
from opscope.store.tables import schema_of

_BATCH_ROWS = 256
_SETTINGS = {"task": "all", "depth": "module", "only": [], "save_child": True, "filter_level": 0}


class NamedFolder(RunFolder):
    """`names` are keys, or their beginnings, that are known to be whole names of ops."""

    def __init__(self, path: Path, names: Collection[str] = ()) -> None:
        self.folder = path
        files = tensor_files(path)
        self._listing = Listing(files)
        if not self._listing.tensors:
            problems = [*self._listing.damage, *self._listing.notices]
            problems.append(f"{path}: holds no tensors; save each under the name of its op")
            raise InputError(printable(problems[0]))
        self._stored: list[Stored] = []
        self._summaries: dict[int, bytes] = {}
        self._tables: dict[tuple[str, int], list[Row]] = {}

        # Only a .npz remembers the order of saving; safetensors sorts its keys.
        is_ordered = [file.suffix.lower() for file in files] == [".npz"]
        slots = _by_slot(self._listing.tensors, names)
        rounds: dict[tuple[int, int], list[Slot]] = {}
        for slot in slots if is_ordered else sorted(slots, key=by_name):
            rounds.setdefault((slot.op.rank, slot.op.round), []).append(slot)
        self._executions: Counter[tuple[int, str, str | None]] = Counter()
        for _, in_round in sorted(rounds.items()):
            self._add_round(in_round, slots)

        self._ranks = sorted({rank for rank, _ in rounds})
        paths = (op["path"] for rank in self._ranks for op in self._tables["ops", rank])
        self.manifest = foreign_manifest("tensors", model_tree(dict.fromkeys(paths, "")))
        self.manifest["order"] = "saved" if is_ordered else "by name"

    def ranks(self) -> list[int]:
        return self._ranks

    def rank_record(self, rank: int) -> dict[str, Any]:
        notices = [*self._listing.damage, *self._listing.notices]
        return foreign_record(rank, None, notices, self.manifest["model"])

    def is_whole(self) -> bool:
        return not self._listing.damage

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Tensors' bytes are only read for statistics, and then only once."""
        schema = schema_of(table, columns)
        rows = self._tables.get((table, rank), [])
        for start in range(0, len(rows), _BATCH_ROWS):
            part = rows[start : start + _BATCH_ROWS]
            if STATISTIC_COLUMNS.intersection(schema.names):
                part = with_statistics(part, dict(enumerate(map(self._summary, part))))
            yield pa.RecordBatch.from_pylist(part, schema)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        try:
            return self._stored[int(row["payload"])].read()
        except InputError as error:
            self._listing.damage.append(str(error))
            raise InputError(printable(str(error))) from error

    def _summary(self, row: Row) -> bytes:
        if row["payload"] not in self._summaries:
            self._summaries[row["payload"]] = UNREAD
            with contextlib.suppress(InputError):  # It has become a notice.
                self._summaries[row["payload"]] = summarise_bytes(self.payload(row), row["dtype"])
        return self._summaries[row["payload"]]

    def _add_round(self, slots: list[Slot], stored: Mapping[Slot, Stored]) -> None:
        started, slots = nested(slots)
        rank, round = started[0].rank, started[0].round
        ops, tensors, rounds = (
            self._tables.setdefault((table, rank), []) for table in ("ops", "tensors", "rounds")
        )
        settings = _SETTINGS | {"backward": any(op.phase == "backward" for op in started)}
        rounds.append(
            {"root": "", "round": round, "rank": rank, "first_op": len(ops)}
            | {"settings": json.dumps(settings)}
        )
        numbers = {op: number for number, op in enumerate(started, len(ops))}
        executions = self._count_executions(started)
        ops += [
            op._asdict() | {"op": numbers[op], "execution": executions[op], "arguments": "{}"}
            for op in started
        ]
        for slot in slots:
            tensor = stored[slot]
            tensors.append(
                slot.op._asdict()
                | {"role": slot.role, "index": slot.position, "op": numbers[slot.op]}
                | {"dtype": tensor.dtype, "shape": tensor.shape, "payload": len(self._stored)}
            )
            self._stored.append(tensor)

    def _count_executions(self, ops: list[OpId]) -> dict[OpId, int]:
        calls: Counter[tuple[int, str, str | None]] = Counter()
        for op in ops:
            place = op.rank, op.path, op.kernel
            calls[place] = max(calls[place], op.call + 1)
        executions = {}
        for op in ops:
            place = op.rank, op.path, op.kernel
            # Backward meets a module's calls in reverse.
            nth = calls[place] - 1 - op.call if op.phase == "backward" else op.call
            executions[op] = self._executions[place] + nth
        self._executions.update(calls)
        return executions


def _by_slot(tensors: list[Stored], names: Collection[str]) -> dict[Slot, Stored]:
    keys = [tensor.key.encode(errors="replace").decode() for tensor in tensors]
    slots = slots_of(keys, frozenset(names))
    found: dict[Slot, Stored] = {}
    for key, tensor in zip(keys, tensors, strict=True):
        other = found.setdefault(slots[key], tensor)
        if other is not tensor:
            raise InputError(
                printable(
                    f"{tensor.file}: {shown(key)} names the same tensor as {shown(other.key)} in "
                    f"{other.file.name}; give one file, or add #call, @round=N or @rank=N to a key"
                )
            )
    return found
