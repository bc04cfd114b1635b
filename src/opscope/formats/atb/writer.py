"""Writes one rank's commits into the tree."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opscope.errors import InputError
from opscope.formats.atb.csv_write import HEADER, csv_rows
from opscope.formats.atb.layout import ROOT, STATISTICS, Row
from opscope.formats.atb.opfiles import OpFiles
from opscope.formats.atb.output import Output
from opscope.formats.atb.placed import PlacedOp, PlacedTensor, place_tensors
from opscope.formats.atb.places import Places
from opscope.formats.atb.sidecar import Sidecar
from opscope.formats.atb.structure import Structure
from opscope.store.run import RunFolder
from opscope.store.schema import SCHEMAS

_REMEMBERED_ROUNDS = 64
# Larger than any pid that Linux gives out.
_PID_STEP = 10**7
_OP_COLUMNS = ("path", "kernel", "phase", "round", "op", "parent", "id", "execution", "arguments")
_TENSOR_COLUMNS = (
    *("op", "rank", "role", "index", "dtype", "shape", "device", "payload", "view", "checksum"),
    *("min", "max", "mean", "l2_norm", "nan_count", "inf_count", "neg_inf_count"),
)


class AtbWriter:
    """Calls must not overlap. `spend` is told the size of everything before it is written."""

    def __init__(
        self, out: Path, store: RunFolder, rank: int, spend: Callable[[int], None]
    ) -> None:
        self._root = out.absolute() / ROOT
        self._store = store
        self._rank = rank
        self._output = Output(spend)
        self._places = Places()
        self._rounds: dict[tuple[str, int], Row] = {}
        self._processes: dict[int, str] = {}
        self._structures: dict[str, Structure] = {}
        self._saved_models: dict[str, list[Row]] = {}

    def write(self, batches: Mapping[str, pa.RecordBatch], model: list[Row]) -> None:
        """Add the forward ops of one commit, which holds rows of one round."""
        self._places.set_model(model)
        for round in _rows(batches, "rounds", SCHEMAS["rounds"].names):
            self._remember(round)
        rows = {
            position: op
            for position, op in enumerate(_rows(batches, "ops", _OP_COLUMNS))
            if op["phase"] == "forward" and op["id"] is not None
        }
        if not rows:
            return
        round = self._round_of(next(iter(rows.values())))
        tensor_rows = _rows(batches, "tensors", _TENSOR_COLUMNS)
        ops = self._place_ops(rows, tensor_rows, round)
        tensors = place_tensors(ops, tensor_rows)

        groups: dict[tuple[str, int], tuple[list[PlacedOp], list[PlacedTensor]]]
        groups = defaultdict(lambda: ([], []))
        for op in ops.values():
            if op.row["parent"] not in ops:
                op.row["parent"] = None
            groups[op.process, op.row["execution"]][0].append(op)
        for tensor in tensors:
            groups[tensor.op.process, tensor.op.row["execution"]][1].append(tensor)

        self._output.start_commit()
        self._write_info(list(ops.values()), round, model)
        for (process, execution), group in groups.items():
            self._write_sidecar(Sidecar(self._root, process), execution, batches, round, *group)
            self._write_round(self._folder(process, execution), round, *group)

    def _remember(self, round: Row) -> None:
        self._rounds[round["root"], round["round"]] = round
        if len(self._rounds) > _REMEMBERED_ROUNDS:
            del self._rounds[next(iter(self._rounds))]

    def _round_of(self, op: Row) -> Row:
        key = self._places.root_of(op["path"]), op["round"]
        if key not in self._rounds:  # A slow thread's, which many others have overtaken.
            for batch in self._store.batches("rounds", self._rank):
                for round in batch.filter(pc.equal(batch["round"], op["round"])).to_pylist():
                    self._remember(round)
        if key not in self._rounds:
            raise InputError(
                f"{self._store.folder}: round {op['round']} is not in the table of rounds; "
                "copy the run again"
            )
        return self._rounds[key]

    def _place_ops(
        self, rows: dict[int, Row], tensors: list[Row], round: Row
    ) -> dict[int, PlacedOp]:
        devices = {
            row["op"]: int(index)
            for row in reversed(tensors)
            if (index := (row["device"] or "").partition(":")[2]).isdecimal()
        }
        ops = {}
        for position, row in rows.items():
            process = self._process(devices.get(row["op"], int(round["device"])))
            op = ops[row["op"]] = PlacedOp(row, position, process, self._places.of(row))
            if op.is_loose_kernel:
                # They are numbered within a round but filed by their module's execution, so
                # those of T5's encoder can meet those of its root from another round.
                folder = self._folder(process, row["execution"])
                op.place = next(p for p in op.place.alternatives() if _claim(folder / p.folder))
        return ops

    def _process(self, device: int) -> str:
        if device not in self._processes:
            # Ranks on different machines can have the same device and pid.
            pids = itertools.count(int(self._store.rank_record(self._rank)["pid"]), _PID_STEP)
            names = (f"{device}_{pid}" for pid in pids)
            process = next(name for name in names if _claim(self._root / "data" / name))
            self._processes[device] = process
            self._structures[process] = Structure(self._root / "info", process, self._output)
        return self._processes[device]

    def _folder(self, process: str, execution: int) -> Path:
        return self._root / "data" / process / str(execution)

    def _write_info(self, ops: list[PlacedOp], round: Row, model: list[Row]) -> None:
        stage = "Decoder" if round["stage"] == "decode" else "Prefill"
        name = f"{self._places.model_name(round['root'])}_{stage}"
        for process in {op.process for op in ops}:
            if self._saved_models.get(process) != model:
                Sidecar(self._root, process).write_record(self._output, self._rank, model)
                self._saved_models[process] = list(model)
            self._structures[process].add(name, [op for op in ops if op.process == process])

    def _write_sidecar(
        self,
        sidecar: Sidecar,
        execution: int,
        batches: Mapping[str, pa.RecordBatch],
        round: Row,
        ops: list[PlacedOp],
        tensors: list[PlacedTensor],
    ) -> None:
        rounds = pa.RecordBatch.from_pylist([round], SCHEMAS["rounds"])
        sidecar.append(self._output, execution, "rounds", rounds.columns)

        columns = _take(batches, "ops", [op.position for op in ops])
        columns["parent"] = pa.array([op.row["parent"] for op in ops], pa.int64())
        columns["folder"] = pa.array([op.place.folder for op in ops], pa.string())
        sidecar.append(self._output, execution, "ops", list(columns.values()))

        columns = _take(batches, "tensors", [tensor.position for tensor in tensors])
        columns["file"] = pa.array([tensor.slot.file for tensor in tensors], pa.string())
        sidecar.append(self._output, execution, "tensors", list(columns.values()))

    def _write_round(
        self, folder: Path, round: Row, ops: list[PlacedOp], tensors: list[PlacedTensor]
    ) -> None:
        settings = json.loads(round["settings"])
        tensors = [tensor for tensor in tensors if not tensor.is_empty]
        folder.mkdir(parents=True, exist_ok=True)
        files = OpFiles(folder, self._store, self._output)
        for op in ops:
            files.write_parameters(op)
        if settings["task"] != "statistics":
            # The filter only acts inside a layer that is itself dumped, with its children.
            level = settings["filter_level"] if settings["save_child"] else 0
            layers = (op.place.layer for op in ops if "_" not in op.place.id)
            files.write_tensors(tensors, dict.fromkeys(layers, level))
        # Last, so that a row never names a file that is not there yet.
        if rows := csv_rows(folder, tensors, settings["task"]):
            self._output.append(folder / STATISTICS, HEADER, rows)


def _rows(batches: Mapping[str, pa.RecordBatch], table: str, columns: Iterable[str]) -> list[Row]:
    return batches[table].select(list(columns)).to_pylist() if table in batches else []


def _take(
    batches: Mapping[str, pa.RecordBatch], table: str, positions: list[int]
) -> dict[str, Any]:
    schema = SCHEMAS[table]
    if not positions:
        return {field.name: pa.array([], field.type) for field in schema}
    taken = batches[table].take(positions)
    return {name: taken[name] for name in schema.names}


def _claim(folder: Path) -> bool:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        return True
    return False
