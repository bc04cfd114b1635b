"""Writes one rank's events as AICB's CSV."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opscope.formats.aicb import words
from opscope.formats.listed import bare_word
from opscope.store.events import COMPUTE, NO_STEP, TRANSFERS, Event, group_size, ranks_in, taken_ns


def _theirs(names: dict[str, str]) -> dict[str, str]:
    return {ours: theirs for theirs, ours in reversed(names.items())}


_OPS, _GROUPS, _PHASES = map(_theirs, (words.OPS, words.GROUPS, words.PHASES))


def aicb_lines(events: Sequence[Event], rank: int, about: Mapping[str, Any]) -> Iterator[str]:
    """`about` is the manifest's `workload`. With timed collectives, this is a result."""
    is_result = any(taken_ns(event) is not None for event in events if event.op != COMPUTE)
    keeps_stages = about.get("source_format") == "aicb"
    steps: dict[int, list[Event]] = {NO_STEP: []}
    for event in events:
        steps.setdefault(max(event.step, NO_STEP), []).append(event)

    yield ",".join(words.COLUMNS)
    for step, own in sorted(steps.items()):
        for event, following in itertools.zip_longest(own, own[1:]):
            if event.op == COMPUTE:
                cells = _computation(event, is_result)
            else:
                cells = _communication(event, rank)
                if following and event.op not in TRANSFERS and event.event not in following.after:
                    cells["additional"] = "overlap"
            if cells:
                yield _line(cells | {"stage": _stage(event, keeps_stages)})
        step_ns = about.get("step_ns", {}).get(str(step), _span_ns(own))
        end = {"comm_type": f"CommType.{words.EPOCH_END}", "msg_size": 0}
        yield _line(end | (_timed(step_ns or 0, 0, 0) if is_result else {}))


def aicb_notes(events: Sequence[Event]) -> list[str]:
    sent = [event for event in events if event.op != COMPUTE]
    added = {_op(event) for event in sent if event.op not in _OPS}
    added |= {_group(event) for event in sent if event.group not in _GROUPS}
    notes = [f"AICB itself has no {' or '.join(sorted(added))}"] if added else []
    if any(event.send_splits or event.recv_splits for event in sent):
        notes.append("uneven splits are lost: the format has only each collective's total")
    return notes


def _line(cells: Mapping[str, object]) -> str:
    defaults = {"stage": "", "additional": "", "count": 1}
    return ",".join(str(cells.get(name, defaults.get(name))) for name in words.COLUMNS)


def _computation(event: Event, is_result: bool) -> dict[str, object]:
    duration_ns = taken_ns(event)
    cells: dict[str, object] = {"comm_type": "CommType.computation", "msg_size": 0}
    if event.gemm and event.kind in ("gemm", "weight_grad"):
        batch, m, n, k = event.gemm
        cells["msg_size"] = f"(({m} {batch} {k}) ({k} {n}))"
    elif duration_ns is None:
        return {}
    if duration_ns is None:
        return cells
    return cells | (_timed(duration_ns, 0, 0) if is_result else {"_elapsed_time": duration_ns})


def _communication(event: Event, rank: int) -> dict[str, object]:
    size = group_size(event)
    cells: dict[str, object] = {
        "comm_type": _op(event),
        "comm_group": _group(event),
        "comm_group_size": size,
        "msg_size": event.bytes or 0,
        "dst" if event.op in ("send", "reduce", "gather") else "src": event.peer,
    }
    if event.op in TRANSFERS:
        cells["additional"] = f"{event.op}_{_side(event, rank)}"
    if (duration_ns := taken_ns(event)) is not None:
        # AICB's own factors, which differ from those of nccl-tests for all_to_all.
        share = 1 - 1 / (size or 1)
        factor = {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}
        cells |= _timed(duration_ns, event.bytes or 0, factor.get(event.op, 1))
    return cells


def _side(event: Event, rank: int) -> str:
    ranks = ranks_in(event.members or str(rank))
    if len(ranks) > 2 and rank in ranks:
        return "next" if event.peer == ranks[(ranks.index(rank) + 1) % len(ranks)] else "prev"
    return "next" if (event.op == "send") == (event.phase == "forward") else "prev"


def _timed(duration_ns: int, size_bytes: int, bus_factor: float) -> dict[str, object]:
    gib_per_s = size_bytes / 2**30 / (duration_ns / 1e9) if duration_ns else 0.0
    return {
        "_elapsed_time": f"{duration_ns / 1e6:.6f}",
        "algbw": round(gib_per_s, 2),
        "busbw": round(gib_per_s * bus_factor, 2),
    }


def _span_ns(events: Sequence[Event]) -> int | None:
    starts = [event.start_ns for event in events if event.start_ns is not None]
    ends = [event.end_ns for event in events if event.end_ns is not None]
    return max(ends) - min(starts) if starts and ends else sum(taken_ns(e) or 0 for e in events)


def _op(event: Event) -> str:
    return f"CommType.{_OPS.get(event.op, event.op)}"


def _group(event: Event) -> str:
    known = _GROUPS | _theirs(words.ADDED_GROUPS)
    other = re.sub(r"\W", "_", str(event.group))
    return f"CommGroup.{known.get(event.group or '', f'recorded_{other}')}"


def _stage(event: Event, keeps_stages: bool) -> str:
    phase = "init" if event.step <= NO_STEP else _PHASES.get(event.phase, "forward")
    stage = (event.name or "") if keeps_stages else ".".join(filter(None, (phase, event.path)))
    return bare_word(stage, also=":")
