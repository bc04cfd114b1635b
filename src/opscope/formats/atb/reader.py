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
from opscope.formats.atb.measure import STATISTIC_COLUMNS, Measurer
from opscope.formats.atb.scan import RoundScan
from opscope.formats.atb.sidecar import Sidecar
from opscope.messages import counted, printable
from opscope.store.run import RunFolder
from opscope.store.schema import FORMAT_NAME, FORMAT_VERSION, SCHEMAS

_CACHED_ROUNDS = 16
_SHOWN_NOTICES = 20
# A payload's number is its round folder's position in the rank, and its own in that folder.
_PAYLOADS_PER_ROUND = 10**8


class _RoundFolder(NamedTuple):
    process: Process
    sidecar: Sidecar | None
    execution: int


class AtbFolder(RunFolder):
    """A rank is a process folder or, in a tree that opscope wrote, the rank that it was."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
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
        return {
            "format": FORMAT_NAME,
            "format_version": FORMAT_VERSION,
            "kind": "dump",
            "source_format": "atb",
            "launch": None,
            "created": None,
            "command": [],
            "versions": {},
            "hardware": {},
            "numbers": dict.fromkeys(SCHEMAS, "measured"),
            "model": self._models.get(rank) or self.rank_record(rank)["model"],
        }

    def ranks(self) -> list[int]:
        return sorted(self._folders)

    def rank_record(self, rank: int) -> dict[str, Any]:
        if rank not in self._records:
            notices: list[str] = []
            ops: dict[str, Row] = {}
            for nth in range(len(self._folders[rank])):
                rows, found = self._read_round(rank, nth)
                notices += found
                ops |= {op["folder"]: op for op in rows.ops}
            if (more := len(notices) - _SHOWN_NOTICES) > 0:
                notices[_SHOWN_NOTICES:] = [f"and {counted(more, 'more problem')} in rank {rank}"]
            self._records[rank] = {
                "rank": rank,
                "pid": self._folders[rank][0].process.pid,
                "status": "complete",
                "notices": list(map(printable, notices)),
                "model": self._models.get(rank) or foreign_model(ops.values()),
            }
        return self._records[rank]

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield a batch for each round folder. Tensors' bytes are only read for statistics."""
        whole = SCHEMAS[table]
        schema = pa.schema(map(whole.field, columns), whole.metadata) if columns else whole
        measurer = Measurer() if STATISTIC_COLUMNS.intersection(schema.names) else None
        rounds: dict[tuple[str, int], Row] = {}
        for nth in range(len(self._folders.get(rank, ()))):
            found, _ = self._read_round(rank, nth)
            if table == "rounds":
                # A round is in several folders if it ran an op twice.
                rounds |= {(row["root"], row["round"]): row for row in found.rounds}
            elif table == "ops":
                yield pa.RecordBatch.from_pylist(found.ops, schema)
            elif table == "tensors":
                rows = (
                    measurer.measure(found.tensors) if measurer else [r for r, _ in found.tensors]
                )
                yield pa.RecordBatch.from_pylist(rows, schema)
        if rounds:
            yield pa.RecordBatch.from_pylist([rounds[key] for key in sorted(rounds)], schema)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        nth, position = divmod(int(row["payload"]), _PAYLOADS_PER_ROUND)
        _, entry = self._read_round(row["rank"], nth)[0].tensors[position]
        if entry.holder is None:
            raise InputError(printable(str(entry.problem)))
        return entry.holder.read()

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
        scan = RoundScan(process.rounds[execution])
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
