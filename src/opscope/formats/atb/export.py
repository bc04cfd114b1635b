"""Converts a whole run into a tree."""

import functools
import os
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from opscope.errors import InputError
from opscope.formats.atb.commits import forward_commits
from opscope.formats.atb.dtypes import BY_NAME
from opscope.formats.atb.layout import ROOT
from opscope.formats.atb.locate import find_processes
from opscope.formats.atb.places import Places
from opscope.formats.atb.writer import AtbWriter
from opscope.messages import counted
from opscope.store.run import RunFolder


@dataclass
class AtbSummary:
    root: Path  # atb_dump_data
    round_folders: list[Path] = field(default_factory=list)
    op_count: int = 0
    tensor_count: int = 0  # the rows of every statistic.csv
    size_bytes: int = 0  # a linked file counts once
    notes: list[str] = field(default_factory=list)  # what ATB cannot hold


def export_atb(store: RunFolder, out: Path, force: bool) -> AtbSummary:
    """Write every rank of the run under `out`/atb_dump_data."""
    summary = AtbSummary(out / ROOT)
    _check_target(store, out, force)
    phases = _count_phases(store)
    if not phases.pop("forward", 0):
        raise InputError(
            f"{store.folder}: no layer, or op inside one, was recorded going forward, "
            "and ATB holds nothing else; export a run from `opscope dump`"
        )
    summary.notes += [
        f"{counted(count, f'{phase} op')} left out: ATB has only the forward pass"
        for phase, count in phases.items()
    ]
    try:
        _remove(summary.root)
        summary.root.mkdir(parents=True)
        try:
            _convert(store, out, summary)
        except BaseException:
            shutil.rmtree(summary.root, ignore_errors=True)
            raise
    except OSError as error:
        raise InputError(
            f"{out}: cannot write the tree here ({error.strerror}); choose another folder"
        ) from error
    return summary


def _check_target(store: RunFolder, out: Path, force: bool) -> None:
    source = Path(os.path.realpath(store.folder))
    if os.path.realpath(out) == str(source) or source.is_relative_to(os.path.realpath(out / ROOT)):
        raise InputError(f"{out}: holds the run that is being exported; choose another folder")
    if os.path.lexists(out / ROOT) and not force:
        raise InputError(
            f"{out}: already holds {ROOT}; choose another folder, or replace it with --force"
        )


def _count_phases(store: RunFolder) -> Counter[str]:
    """Count the ops of each phase, less the forward ones that have no place in the tree."""
    phases: Counter[str] = Counter()
    for rank in store.ranks():
        for batch in store.batches("ops", rank, ["phase", "id"]):
            counts = pc.or_(pc.not_equal(batch["phase"], "forward"), pc.is_valid(batch["id"]))
            phases.update(batch["phase"].filter(counts).to_pylist())
    return phases


def _remove(root: Path) -> None:
    if root.is_dir() and not root.is_symlink():
        shutil.rmtree(root)
    else:
        root.unlink(missing_ok=True)


def _convert(store: RunFolder, out: Path, summary: AtbSummary) -> None:
    def spend(size_bytes: int) -> None:
        summary.size_bytes += size_bytes

    losses: Counter[str] = Counter()
    for rank in store.ranks():
        model = store.rank_record(rank)["model"]
        places = Places()
        places.set_model(model)
        writer = AtbWriter(out, store, rank, spend)
        for commit in forward_commits(store, rank, functools.cache(places.root_of)):
            writer.write(commit, model)
            _count(commit["ops"], commit["tensors"], summary, losses)
    if not summary.tensor_count:
        raise InputError(
            f"{store.folder}: its layers have no tensors that ATB can hold; export another run"
        )
    summary.round_folders = [
        summary.root / "data" / process.name / str(execution)
        for process in find_processes(summary.root)
        for execution in process.rounds
    ]
    summary.notes += [f"{counted(count, 'tensor')} {fate}" for fate, count in losses.items()]


def _count(
    ops: pa.RecordBatch, tensors: pa.RecordBatch, summary: AtbSummary, losses: Counter[str]
) -> None:
    placed = set(ops["op"].filter(pc.is_valid(ops["id"])).to_pylist())
    summary.op_count += len(placed)
    for row in tensors.select(["op", "dtype", "shape"]).to_pylist():
        if row["op"] not in placed:
            losses["of the root and other containers left out: ATB starts at the layers"] += 1
        elif 0 in row["shape"]:
            losses["with no elements left out, as ATB does"] += 1
        else:
            summary.tensor_count += 1
            if row["dtype"] not in BY_NAME:
                losses[f'written with the dtype "undefined": ATB has no {row["dtype"]}'] += 1
