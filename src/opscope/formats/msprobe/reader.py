"""Presents a dump as a run."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.formats.foreign import Row, foreign_manifest, foreign_record, model_tree
from opscope.formats.msprobe.locate import StepFile, find_ranks
from opscope.formats.msprobe.step import NUMBERS_PER_STEP, PAYLOADS, Step
from opscope.messages import printable
from opscope.store.run import RunFolder
from opscope.store.schema import SCHEMAS
from opscope.store.tables import schema_of

# Parsing is slow and its result small, so most dumps are parsed only once.
_CACHED_ROWS = 500_000


class _Tables(NamedTuple):
    batches: dict[str, pa.RecordBatch]
    files: list[str | None]  # for each row of `tensors`


class _Outline(NamedTuple):
    """What is kept of every step that has been read."""

    row_counts: dict[str, int]
    types: dict[str, str]
    has_checksums: bool
    notices: list[str]
    damage: list[str]


class MsprobeFolder(RunFolder):
    """Step N is round N. A step is parsed when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.folder = path
        self._steps = {
            rank: {place.step: place for place in places}
            for rank, places in find_ranks(path).items()
        }
        self._outlines: dict[StepFile, _Outline] = {}
        self._cache: dict[StepFile, _Tables] = {}
        self._cached_rows = 0

        outlines = (outline for rank in self._steps for outline in self._outlines_of(rank))
        problems: list[str] = []
        for outline in outlines:
            if outline.row_counts.get("ops"):
                self._has_checksums = outline.has_checksums
                return
            problems += outline.damage
        problems.append(f'{path}: no op was dumped; use the task "statistics" or "tensor"')
        raise InputError(printable(problems[0]))

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:  # type: ignore[override]
        manifest = foreign_manifest("msprobe", self.rank_record(self.ranks()[0])["model"])
        return manifest | ({"checksum": "crc32"} if self._has_checksums else {})

    def ranks(self) -> list[int]:
        return list(self._steps)

    def rank_record(self, rank: int) -> dict[str, Any]:
        types: dict[str, str] = {}
        notices: list[str] = []
        for outline in self._outlines_of(rank):
            types |= outline.types
            notices += outline.damage + outline.notices
        first = next(iter(self._steps[rank].values()))
        if first.pid is not None and len(self._steps) > 1:
            notices.append(f"{first.file.parent}: has no rank, and was read as rank {rank}")
        return foreign_record(rank, first.pid, notices, model_tree(types))

    def is_whole(self) -> bool:
        return not any(each.damage for rank in self._steps for each in self._outlines_of(rank))

    def batches(
        self, table: str, rank: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield a batch for each step."""
        schema = schema_of(table, columns)
        for step, place in self._steps.get(rank, {}).items():
            count = self._outline(rank, place).row_counts.get(table)
            if count and schema.names == ["round"]:
                yield pa.RecordBatch.from_arrays([pa.repeat(step, count)], schema=schema)
            elif count and (batch := self._read(rank, place).batches.get(table)) is not None:
                if "checksum" in batch.schema.names and not self._has_checksums:
                    at = batch.schema.get_field_index("checksum")
                    batch = batch.set_column(at, "checksum", pa.nulls(len(batch), pa.int64()))
                yield batch.select(schema.names)

    def payload(self, row: Mapping[str, Any]) -> NDArray[np.uint8]:
        step, position = divmod(int(row["payload"]), NUMBERS_PER_STEP)
        place = self._steps[row["rank"]][step]
        tables = self._read(row["rank"], place)
        (described,) = (
            tables.batches["tensors"]
            .select(["dtype", "shape"])[position : position + 1]
            .to_pylist()
        )
        try:
            return _load(place.file.with_name(PAYLOADS) / str(tables.files[position]), described)
        except InputError as error:
            self._outlines[place].damage.append(str(error))
            raise

    def _outlines_of(self, rank: int) -> Iterator[_Outline]:
        return (self._outline(rank, place) for place in self._steps[rank].values())

    def _outline(self, rank: int, place: StepFile) -> _Outline:
        if place not in self._outlines:
            self._read(rank, place)
        return self._outlines[place]

    def _read(self, rank: int, place: StepFile) -> _Tables:
        if place not in self._cache:
            tables = self._parse(rank, place)
            self._cached_rows += len(tables.files)
            while self._cache and self._cached_rows > _CACHED_ROWS:
                self._cached_rows -= len(self._cache.pop(next(iter(self._cache))).files)
            self._cache[place] = tables
        return self._cache[place]

    def _parse(self, rank: int, place: StepFile) -> _Tables:
        try:
            step = Step(place, rank)
        except InputError as error:  # A kill leaves the last step so, and must spare the others.
            self._outlines[place] = _Outline({}, {}, False, [], [str(error)])
            return _Tables({}, [])
        rows = {"ops": step.ops, "tensors": step.tensors, "rounds": _rounds(step)}
        outline = _Outline(
            row_counts={table: len(each) for table, each in rows.items()},
            types=step.types,
            has_checksums=any(row["checksum"] is not None for row in step.tensors),
            notices=step.notices,
            damage=step.damage,
        )
        self._outlines.setdefault(place, outline)
        batches = {table: pa.RecordBatch.from_pylist(rows[table], SCHEMAS[table]) for table in rows}
        return _Tables(batches, [row["file"] for row in step.tensors])


def _rounds(step: Step) -> list[Row]:
    settings: Row = {
        "task": "all" if any("payload" in row for row in step.tensors) else "statistics",
        "depth": "kernel" if any(op["kernel"] for op in step.ops) else "module",
        "only": [],
        "save_child": True,
        "backward": any(op["phase"] == "backward" for op in step.ops),
        "filter_level": 0,
    }
    return [
        first | {"root": "", "first_op": first["op"], "settings": json.dumps(settings)}
        for first in step.ops[:1]
    ]


def _load(file: Path, described: Row) -> NDArray[np.uint8]:
    import torch

    try:
        tensor = torch.load(file, map_location="cpu", weights_only=True)
        found = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        values = tensor.detach().to_dense().resolve_conj().resolve_neg()
        # A copy, since `view` refuses the odd strides that a tensor of one value may have.
        flat = torch.empty(values.numel(), dtype=values.dtype).copy_(values.reshape(-1))
        data: NDArray[np.uint8] = flat.view(torch.uint8).numpy()
    except Exception as error:  # An unpickler can fail in any way.
        raise InputError(
            printable(f"{file}: damaged, or more than a plain tensor; copy the dump again")
        ) from error
    if found != described:
        raise InputError(
            printable(
                f"{file}: holds {found['dtype']} {found['shape']}, but dump.json says "
                f"{described['dtype']} {described['shape']}; copy the dump again"
            )
        )
    return data
