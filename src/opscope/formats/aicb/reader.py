"""Reads AICB's CSV: the set-up, and then each step, is closed by an `epoch_end` row."""

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from opscope.formats.aicb import words
from opscope.formats.aicb.rows import Row, read_rows
from opscope.formats.listed import Listing, members_with_rank_0, world_around
from opscope.inputs.table import read_table
from opscope.inputs.words import fold
from opscope.store.events import COMPUTE, NO_STEP, TRANSFERS, Event, ranks_in

_HEAD_CHARACTERS = 20_000
_PHASES = {fold(theirs): ours for theirs, ours in words.PHASES.items()}


def is_aicb(text: str) -> bool:
    return "commtype" in fold(text[:_HEAD_CHARACTERS])


def read_aicb(file: Path, text: str, world_size: int | None) -> Listing:
    table = read_table(file, words.COLUMNS)
    listing = Listing("aicb")
    rows = read_rows(table, listing.notices)
    title = re.search(r"\[\s*rank\s*0\s*~\s*rank\s*(\d{1,7})\s*\]", text[:200], re.IGNORECASE)
    sizes = _group_sizes(rows, int(title[1]) + 1 if title else None, world_size, listing.notices)
    listing.world_size = sizes.get("world")
    listing.facts["layout"] = {axis: sizes.get(axis, 1) for axis in ("tp", "ep", "pp")}

    # With AIOB, a workload has nanoseconds of compute in the column where a result has ms.
    is_result = any(row.elapsed is not None for row in rows if row.op != COMPUTE)
    ns_a_unit = 1e6 if is_result else 1
    ends = [position for position, row in enumerate(rows) if row.op == words.EPOCH_END]
    has_set_up = bool(ends) and any(row.op != words.EPOCH_END for row in rows[ends[0] :])
    step = NO_STEP if has_set_up else 0
    step_times: dict[str, int] = {}
    event_of = functools.cache(lambda row: _event(row, sizes))  # Steps repeat their rows.
    for row in rows:
        duration_ns = None if row.elapsed is None else round(row.elapsed * ns_a_unit)
        if row.op == words.EPOCH_END:
            step_times |= {} if duration_ns is None else {str(step): duration_ns}
            step += 1
            continue
        event = event_of(row._replace(elapsed=None))._replace(step=step, duration_ns=duration_ns)
        for _ in range(row.repeats):
            listing.add(event, blocks=row.additional != "overlap")
    listing.facts["step_ns"] = step_times
    return listing


def _event(row: Row, sizes: Mapping[str, int]) -> Event:
    first_word, _, path = row.stage.partition(".")
    event = Event(row.op, path, _PHASES.get(fold(first_word), "forward"), row.stage)
    if row.op == COMPUTE or row.group is None:
        flops = 2 * math.prod(row.gemm) if row.gemm else None
        return event._replace(kind="gemm" if row.gemm else None, gemm=row.gemm, flops=flops)
    members = members_with_rank_0(row.group, _size(row) or sizes.get(row.group), sizes)
    ranks, peer = ranks_in(members or "0"), row.peer
    if row.op in TRANSFERS and members is not None:
        peer = ranks[-1 if row.additional.endswith("prev") else 1 % len(ranks)]
    elif row.op in ("broadcast", "reduce", *words.ADDED_OPS) and peer not in ranks:
        peer = 0
    return event._replace(group=row.group, members=members, bytes=row.bytes or 0, peer=peer)


def _size(row: Row) -> int | None:
    """AICB gives every send and recv a group of 1."""
    return None if row.op in TRANSFERS and row.size == 1 else row.size


def _group_sizes(
    rows: list[Row], stated: int | None, assumed: int | None, notices: list[str]
) -> dict[str, int]:
    """Some rows have no size, though others of their group do."""
    seen = Counter((row.group, size) for row in rows if row.group and (size := _size(row)))
    sizes = {group: size for (group, size), _ in reversed(seen.most_common())}
    for name in ("dp", "world"):  # Parts of these go by the same name.
        if found := [size for group, size in seen if group == name]:
            sizes[name] = max(found)
    groups = {row.group for row in rows}
    tp = sizes.get("tp", 1)
    if "dp" in sizes and "expert_dp" in sizes:
        sizes.setdefault("ep", max(1, sizes["dp"] // sizes["expert_dp"]))

    lacks_dp = "dp" in groups and "dp" not in sizes
    stage_size = tp * max(sizes.get(axis, 1) for axis in ("dp", "cp", "ep"))
    if not lacks_dp and "pp" in sizes:
        sizes["world"] = max(sizes.get("world", 1), stage_size * sizes["pp"])
    world = stated or sizes.get("world")
    if world is None and (lacks_dp or "pp" in groups):
        stages = sizes.get("pp", 2 if "pp" in groups else 1)
        world = world_around(assumed, stage_size * stages)
    if world is None and not lacks_dp and "pp" not in groups and sizes:
        world = stage_size
    if world is None:
        return sizes
    if lacks_dp:
        sizes["dp"] = max(1, world // tp // sizes.get("pp", 1))
    elif "dp" in sizes:
        sizes.setdefault("pp", max(1, world // stage_size))
    if "ep" in groups and "ep" not in sizes and "dp" in sizes:
        sizes["ep"] = sizes["dp"]
        notices.append(f"the file gives ep no size, so it is taken to be dp's, {sizes['dp']}")
    return sizes | {"world": world}
