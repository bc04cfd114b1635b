"""Presents a dump as a run."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.formats.atb.identify import RoundRows, foreign_model, foreign_rows, recorded_rows
from opscope.formats.atb.layout import ROOT, Row
from opscope.formats.atb.locate import Process, find_processes
from opscope.formats.atb.measure import Measurer
from opscope.formats.atb.scan import RoundScan
from opscope.formats.atb.sidecar import Sidecar
from opscope.formats.foreign import foreign_manifest, foreign_record, order_of_events
from opscope.formats.statistics import STATISTIC_COLUMNS
from opscope.messages import printable
from opscope.store.run import RunFolder
from opscope.store.tables import schema_of

_CACHED_ROUNDS = 16
# A payload's number is its round folder's position in the rank, and its own in that folder.
_PAYLOADS_PER_ROUND = 10**8


class _RoundFolder(NamedTuple):
    process: Process
    sidecar: Sidecar | None
    execution: int


class AtbFolder(RunFolder):
    """A rank is a process folder or, in a tree that opscope wrote, the rank that it was."""

    def __init__(self, folder: Path, salvage: bool = False) -> None:
        self.folder = folder
        self._salvage = salvage
        # By rank and round, the positions of the folders that hold its ops.
        self._holders: dict[int, dict[int, list[int]]] = {}
        self._folders: dict[int, list[_RoundFolder]] = {}
        self._models: dict[int, list[Row]] = {}
        self._records: dict[int, Row] = {}
        self._read_round = functools.lru_cache(_CACHED_ROUNDS)(self._scan_round)

        processes = find_processes(folder)
        if not processes:
            raise InputError(
                f"{folder}: no round has been dumped here; give a folder that holds "
                f"{ROOT}/data/<device>_<pid>/<round>"
            )
        foreign = [process for process in processes if not self._add_ours(process)]
        for rank, process in enumerate(foreign, max(self._folders, default=-1) + 1):
            self._folders[rank] = [_RoundFolder(process, None, n) for n in process.rounds]

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:  # type: ignore[override]
        rank = self.ranks()[0]
        return foreign_manifest("atb", self._models.get(rank) or self.rank_record(rank)["model"])

    def ranks(self) -> list[int]:
        return sorted(self._folders)

    def rank_record(self, rank: int) -> dict[str, Any]:
        if rank not in self._records:
            notices: list[str] = []
            ops: dict[str, Row] = {}
            holders: dict[int, list[int]] = {}
            for nth in range(len(self._folders[rank])):
                rows, found = self._read_round(rank, nth)
                notices += found
                ops |= {op["folder"]: op for op in rows.ops}
                for round in {row["round"] for row in (*rows.rounds, *rows.ops)}:
                    holders.setdefault(round, []).append(nth)
            self._holders[rank] = holders
            model = self._models.get(rank) or foreign_model(ops.values())
            pid = self._folders[rank][0].process.pid
            self._records[rank] = foreign_record(rank, pid, notices, model)
        return self._records[rank]

    def is_whole(self) -> bool:
        # Each of a tree's notices is about something that could not be read.
        return not self.notices()

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield a batch for each round. Tensors' bytes are only read for statistics."""
        schema = schema_of(table, columns)
        measurer = Measurer() if STATISTIC_COLUMNS.intersection(schema.names) else None
        for found in self._rounds(rank) if table in RoundRows._fields else ():
            if table != "tensors":
                rows = found.ops if table == "ops" else found.rounds
            elif measurer:
                rows = measurer.measure(found.tensors)
            else:
                rows = [row for row, _ in found.tensors]
            yield pa.RecordBatch.from_pylist(rows, schema)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        nth, position = divmod(int(row["payload"]), _PAYLOADS_PER_ROUND)
        _, entry = self._read_round(row["rank"], nth)[0].tensors[position]
        if entry.holder is None:
            raise InputError(printable(str(entry.problem)))
        return entry.holder.read()

    def _rounds(self, rank: int) -> Iterator[RoundRows]:
        folders = self._folders.get(rank, [])
        if not any(folder.sidecar for folder in folders):
            yield from (self._read_round(rank, nth)[0] for nth in range(len(folders)))
            return
        # Folders go by each op's own count, so one round is in several if it ran an op twice.
        self.rank_record(rank)
        for round, holders in sorted(self._holders[rank].items()):
            parts = [self._read_round(rank, nth)[0] for nth in holders]
            roots = {r["root"]: r for part in parts for r in part.rounds if r["round"] == round}
            ops = [op for part in parts for op in part.ops if op["round"] == round]
            tensors = [pair for part in parts for pair in part.tensors if pair[0]["round"] == round]
            order = order_of_events(ops, [row for row, _ in tensors])
            ops.sort(key=lambda op: op["op"])
            yield RoundRows(list(roots.values()), ops, [tensors[position] for position in order])

    def _add_ours(self, process: Process) -> bool:
        sidecar = Sidecar(process.root, process.name) if process.root else None
        record = sidecar.read_record() if sidecar else None
        if record is None:
            return False
        self._models[record["rank"]] = record["model"]
        folders = (_RoundFolder(process, sidecar, n) for n in process.rounds)
        self._folders[record["rank"]] = sorted(
            itertools.chain(self._folders.get(record["rank"], ()), folders),
            key=lambda folder: folder.execution,
        )
        return True

    def _scan_round(self, rank: int, nth: int) -> tuple[RoundRows, list[str]]:
        process, sidecar, execution = self._folders[rank][nth]
        try:
            scan = RoundScan(process.rounds[execution])
        except InputError as error:
            if not self._salvage:
                raise
            return RoundRows([], [], []), [f"{error} (that round was left out)"]
        try:
            recorded = recorded_rows(scan, sidecar, execution) if sidecar else None
        except InputError as error:  # A kill leaves the last round so, and must spare the others.
            recorded = None
            scan.notices.append(f"{error}; that round's ops have ATB's names")
        rows = recorded or foreign_rows(scan, execution, rank, process.device, nth)
        # Tensors with the same bytes share a number. A damaged one has a number too, so that
        # asking for it says what is wrong.
        numbers: dict[object, int] = {}
        for number, (row, entry) in enumerate(rows.tensors, nth * _PAYLOADS_PER_ROUND):
            if entry.holder:
                row["payload"] = numbers.setdefault(entry.holder.inode, number)
            elif entry.problem:
                row |= {"payload": number, "note": "its .bin file is missing or damaged"}
        return rows, scan.notices
