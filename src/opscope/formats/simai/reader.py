"""Reads SimAI's workload text."""

import re
from pathlib import Path
from typing import NamedTuple

from opscope.errors import InputError, closest
from opscope.formats.listed import Listing, members_with_rank_0, world_around
from opscope.formats.simai import FILLER_NS, FORWARD, INPUT_GRADIENT, OPS, POLICY, WEIGHT_GRADIENT
from opscope.inputs.numbers import readings
from opscope.inputs.text import without_fence
from opscope.inputs.words import shown, tidy
from opscope.messages import counted
from opscope.store.events import COMPUTE, MAX_RANKS, Event

_HYBRIDS = ("TRANSFORMER", "DATA_MODEL", "MODEL_DATA", "CUSTOMIZED", "DLRM", "DLRM_ENHANCED")
_POLICIES = [POLICY, "MICRO", "DATA", "MODEL", "DISTRIBUTED_INFERENCE"]
_POLICIES += [f"HYBRID_{name}" for name in _HYBRIDS]
_KEYS = {
    "model_parallel_npu_group": "tp",
    "ep": "ep",
    "pp": "pp",
    "vpp": "virtual_stages",
    "ga": "micro_batches",
    "all_gpus": "world",
    "pp_comm": "pipeline_bytes",
    "checkpoints": "checkpoints",
}
_FIELDS = 12
_COLUMN_NAMES = ("forward", "input-gradient", "weight-gradient")
# AICB's own files have it, though SimAI takes it for NONE.
_OPS = OPS | {"BROADCAST": "broadcast"}
_SUFFIXES = {"_DP_EP": "expert_dp", "_EP": "ep", "": None}


class _Line(NamedTuple):
    place: str
    words: list[str]

    def number(self, position: int, what: str, least: int = 0, most: int = 2**62) -> int:
        text = "".join(self.words[position : position + 1])
        value = readings(text).get(".", -1)
        if not least <= value <= most or value % 1:
            raise InputError(
                f"{self.place}: {what} is {shown(text)}; write a whole number of {least} or more"
                + (f", up to {most:,}" if value > most else "")
            )
        return int(value)


def is_simai(text: str) -> bool:
    first = [*_words(without_fence(text).lstrip().partition("\n")[0][:1000]), ""][0].upper()
    return first in _POLICIES or first.startswith("HYBRID_")


def read_simai(file: Path, text: str, world_size: int | None) -> Listing:
    numbered = enumerate(without_fence(text).split("\n"), 1)
    header, *lines = [
        _Line(f"{file}:{n}", words) for n, line in numbered if (words := _words(line))
    ]
    policy = header.words[0].upper()
    if policy not in _POLICIES:
        raise InputError(
            f"{header.place}: {shown(header.words[0])} is no kind of SimAI workload; "
            f"closest is {shown(closest(policy, _POLICIES))}"
        )
    rows = _rows(header, lines, _FIELDS + (policy == "HYBRID_CUSTOMIZED"))
    stated = _settings(header)
    sizes = _group_sizes(header, stated, world_size)
    listing = Listing("simai", sizes.get("world"))
    listing.facts["layout"] = {key: value for key, value in stated.items() if key != "world"}
    if stated.get("pp", 1) > 1:
        listing.notices.append("the pipeline's sends are not events: SimAI has a formula for them")
    if stated.get("checkpoints"):
        listing.notices.append("the forward passes that checkpoints repeat are left out")

    if policy == "MICRO":
        order = [(row, WEIGHT_GRADIENT) for row in rows]
    else:
        order = [(row, FORWARD) for row in rows]
        order += [(row, c) for row in reversed(rows) for c in (INPUT_GRADIENT, WEIGHT_GRADIENT)]
    for row, column in order:
        for event in _events(row, column):
            if event.group is not None:
                members = members_with_rank_0(event.group, sizes.get(event.group), sizes)
                event = event._replace(members=members)
            overlaps = column == WEIGHT_GRADIENT and event.op != COMPUTE and policy != "MICRO"
            listing.add(event, blocks=not overlaps)
    if any(event.op == "broadcast" for event in listing.events):
        listing.notices.append("BROADCAST is read here, but SimAI itself skips it")
    return listing


def _words(line: str) -> list[str]:
    """A spreadsheet saves the file with its own separator and quotes."""
    return re.findall(r'[^\s,;"]+', tidy(line).replace(":", ": "))


def _rows(header: _Line, lines: list[_Line], width: int) -> list[_Line]:
    if not lines or len(lines[0].words) != 1:
        place = lines[0].place if lines else header.place
        raise InputError(f"{place}: the number of rows is missing; put it alone on the second line")
    count, rows = lines[0].number(0, "the number of rows"), lines[1:]
    for row in rows:
        if len(row.words) != width:
            raise InputError(
                f"{row.place}: {shown(' '.join(row.words))} has "
                f"{counted(len(row.words), 'field')}; a row has {width}, with no space in a name "
                "and no separator in a number"
            )
    if count != len(rows):
        raise InputError(
            f"{lines[0].place}: it says {counted(count, 'row')}, but {len(rows):,} follow; "
            "correct the number, or copy the file again"
        )
    return rows


def _settings(header: _Line) -> dict[str, int]:
    settings = {}
    for position, word in enumerate(header.words):
        if key := _KEYS.get(word.lower().removesuffix(":")):
            bounds = (0, 2**62) if key in ("pipeline_bytes", "checkpoints") else (1, MAX_RANKS)
            settings[key] = header.number(position + 1, word.removesuffix(":"), *bounds)
    return settings


def _group_sizes(header: _Line, stated: dict[str, int], assumed: int | None) -> dict[str, int]:
    sizes: dict[str, int] = {axis: stated[axis] for axis in ("tp", "ep", "pp") if axis in stated}
    tp, pp = stated.get("tp", 1), stated.get("pp", 1)
    world = stated.get("world") or world_around(assumed, tp * pp * stated.get("ep", 1))
    if world is None:
        return sizes
    if world % (tp * pp):
        raise InputError(
            f"{header.place}: tp={tp} * pp={pp} does not divide the {world} ranks; "
            f"use a multiple of {tp * pp}"
        )
    dp = world // (tp * pp)
    return sizes | {"world": world, "dp": dp, "expert_dp": max(1, dp // stated.get("ep", 1))}


def _events(row: _Line, column: int) -> list[Event]:
    start, what = 2 + 3 * column, f"the {_COLUMN_NAMES[column]}"
    duration_ns, size_bytes = (
        row.number(start, f"{what} time"),
        row.number(start + 2, f"{what} size"),
    )
    phase = "forward" if column == FORWARD else "backward"
    events = []
    if duration_ns > FILLER_NS:
        kind = "weight_grad" if column == WEIGHT_GRADIENT else None
        events.append(Event(COMPUTE, row.words[0], phase, kind=kind, duration_ns=duration_ns))

    word = row.words[start + 1].upper()
    if word == "NONE":
        return events
    suffix = next(suffix for suffix in _SUFFIXES if word.endswith(suffix))
    op = _OPS.get(word.removesuffix(suffix))
    if op is None:
        known = ["NONE", *(name + suffix for name in OPS for suffix in _SUFFIXES)]
        raise InputError(
            f"{row.place}: {what} collective is {shown(row.words[start + 1])}, which SimAI would "
            f"skip without a word; closest is {shown(closest(word[:100], known))}"
        )
    group = _SUFFIXES[suffix] or ("dp" if column == WEIGHT_GRADIENT else "tp")
    root = 0 if op == "broadcast" else None
    return [*events, Event(op, row.words[0], phase, group=group, bytes=size_bytes, peer=root)]
