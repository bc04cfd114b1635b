"""Picks rows out of a stored run, by the same names and selectors that a dump takes."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opscope.errors import InputError, closest
from opscope.ops.identity import Namer, OpId, place_name
from opscope.ops.selector import Selector, device_matches
from opscope.ops.unit import Unit, units_from
from opscope.store.run import RunFolder

SHOWN = ("role", "index", "name", "argument", "dtype", "shape", "note")
STATISTICS = ("min", "max", "mean", "l2_norm", "nan_count", "inf_count")
Row = dict[str, Any]


@dataclass(frozen=True)
class Listing:
    rows: list[Row]  # each with its op's printed name under "op"
    has_more: bool


def namer_of(store: RunFolder) -> Namer:
    def extremes() -> Iterator[OpId]:
        # One op for each place and phase, with the highest numbers that it has, is enough.
        for rank in store.ranks():
            for batch in store.batches("ops", rank, OpId._fields):
                grouped = pa.table(batch).group_by(["path", "kernel", "phase"], use_threads=False)
                highest = grouped.aggregate([("round", "max"), ("call", "max")])
                for row in highest.to_pylist():
                    place = row["path"], row["kernel"], row["phase"]
                    yield OpId(*place, row["round_max"], row["call_max"], rank)

    return Namer(extremes())


def op_id(row: Row) -> OpId:
    return OpId(*(row[field] for field in OpId._fields))


def list_tensors(
    store: RunFolder, selectors: Sequence[Selector], limit: int | None, outputs_only: bool
) -> Listing:
    for selector in selectors:
        _require_match(store, selector)
    rows = (
        row
        for rank in store.ranks()
        for row in _selected_rows(store, rank, selectors)
        if row["role"] == "output" or not outputs_only
    )
    found = list(itertools.islice(rows, None if limit is None else limit + 1))
    namer = namer_of(store)
    shown = [row | {"op": namer.name(op_id(row))} for row in found[:limit]]
    return Listing(shown, has_more=len(shown) < len(found))


def _require_match(store: RunFolder, selector: Selector) -> None:
    if any(next(_selected_rows(store, rank, [selector]), None) for rank in store.ranks()):
        return
    places = store.table("ops", ["path", "kernel"]).group_by(["path", "kernel"]).aggregate([])
    place = re.split("[#@]", selector.text)[0]
    nearest = closest(place, (place_name(**found) for found in places.to_pylist()))
    hint = f'closest is "{nearest}"' if nearest else "it holds none"
    if nearest == place:
        hint = f'"{place}" is there, but not with that call, phase, round, rank or device'
    raise InputError(f'--only: "{selector.text}" matches no op of this run; {hint}')


def _selected_rows(store: RunFolder, rank: int, selectors: Sequence[Selector]) -> Iterator[Row]:
    chosen = _chosen_ops(store, rank, selectors) if selectors else None
    columns = (*OpId._fields, *SHOWN, *STATISTICS, "device", "op")
    for batch in store.batches("tensors", rank, columns):
        if chosen is not None:
            batch = batch.filter(pc.is_in(batch["op"], pa.array(list(chosen), pa.int64())))
        for start in range(0, batch.num_rows, 256):
            for row in batch.slice(start, 256).to_pylist():
                wanted = chosen[row["op"]] if chosen else [None]
                if any(d is None or device_matches(d, row["device"]) for d in wanted):
                    yield row


def _chosen_ops(
    store: RunFolder, rank: int, selectors: Sequence[Selector]
) -> dict[int, list[str | None]]:
    """Map each matching op to the devices that its selectors ask for; only tensors have one."""
    units = units_from(store.rank_record(rank)["model"])

    @functools.cache
    def candidates(path: str, kernel: str | None) -> list[Selector]:
        unit = units.get(path) or Unit(path, "", None)
        return [selector for selector in selectors if selector.matches_place(unit, kernel)]

    chosen: dict[int, list[str | None]] = {}
    for batch in store.batches("ops", rank, (*OpId._fields, "id", "op")):
        for path, kernel, *moment, id, op in zip(*batch.to_pydict().values(), strict=True):
            for selector in candidates(path, kernel):
                if selector.id in (None, id) and selector.matches_moment(*moment):
                    chosen.setdefault(op, []).append(selector.device)
    return chosen
