"""Writes a workload in another tool's format, or another tool's workload as a run."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opscope.api.written_files import check_replaceable, written_whole
from opscope.comm.saved import events_for, job_of
from opscope.comm.steady import steady_events
from opscope.errors import InputError
from opscope.formats.aicb.writer import aicb_lines, aicb_notes
from opscope.formats.chakra import ChakraWriter
from opscope.formats.listed import ListedWorkload
from opscope.formats.simai.writer import SimaiText
from opscope.ops.ranges import Ranges
from opscope.store.events import Event, members_text
from opscope.store.naming import unused_folder
from opscope.store.run import RunFolder
from opscope.store.workloads import create_workload, write_events

_FILE_NAMES = {"aicb": "workload.csv", "simai": "workload.txt"}
_TRACE, _GROUPS = re.compile(r"workload\.\d+\.et"), "comm_groups.json"
# Unasked, every rank is written if that is about this quick.
_MAX_EVENTS = 1_000_000


@dataclass(frozen=True)
class Exported:
    file: Path
    format: str
    ranks: list[int]
    row_count: int
    notes: list[str]


def export_workload(
    run: RunFolder, format: str, out: Path | None, force: bool, ranks: Ranges | None = None
) -> Exported:
    """`format` is aicb, simai, chakra or opscope."""
    if not run.ranks():
        raise InputError(f"{run.folder}: it holds no rank's events; record or generate it again")
    if out is not None and out.resolve() == run.folder.resolve():
        raise InputError(f"{out}: this is what is being exported; choose another place")
    notes = list(run.notices())
    if format == "opscope":
        chosen = _chosen(run, ranks, False, notes)
        file, count = _as_run(run, chosen, out, force)
    elif format == "chakra":
        file = out or unused_folder(format, run.folder.name)
        chosen = _chosen(run, ranks, file.suffix == ".et", notes)
        count = _as_chakra(run, chosen, file, force)
    else:
        file = out or unused_folder(format, run.folder.name) / _FILE_NAMES[format]
        check_replaceable(file, force)
        [rank] = chosen = _chosen(run, ranks, True, notes)
        if format == "aicb":
            events = _every_step(run, rank)
            count = _write_lines(file, aicb_lines(events, rank, _about(run))) - 1
            notes += aicb_notes(events)
        else:
            events = events_for(run, rank)
            text = SimaiText(events if _is_generated(run) else steady_events(events), _about(run))
            count = _write_lines(file, text.lines()) - 2
            notes += text.notes()
    if isinstance(run, ListedWorkload) and chosen != [0]:
        notes.append("the file has just rank 0; the other ranks' events and times are copies of it")
    return Exported(file, format, chosen, count, notes)


def _about(run: RunFolder) -> dict[str, Any]:
    return dict(run.manifest.get("workload", {}))


def _is_generated(run: RunFolder) -> bool:
    return _about(run).get("source") == "generated"


def _chosen(run: RunFolder, asked: Ranges | None, just_one: bool, notes: list[str]) -> list[int]:
    stored = available = run.ranks()
    is_mirrored = isinstance(run, ListedWorkload) and _about(run)["layout"].get("pp", 1) == 1
    if is_mirrored or (_is_generated(run) and job_of(run)):
        available = list(range(_about(run).get("world_size") or 1))
    if asked is not None:
        chosen = [rank for rank in available if rank in asked]
        lacking = [n for span in asked.spans for n in span if n is not None and n not in available]
        if lacking:
            raise InputError(
                f"--rank: {run.folder} has no rank {lacking[0]}; it has {members_text(available)}"
            )
        if just_one and len(chosen) > 1:
            raise InputError(f"--rank: this file holds one rank, not {len(chosen):,}; give one")
        return chosen
    if just_one:
        notes += [f"this is rank {stored[0]}; --rank chooses another"] if stored[1:] else []
        return stored[:1]
    if len(_every_step(run, stored[0])) * len(available) <= _MAX_EVENTS or available == stored:
        return available
    notes.append(f"of {len(available):,} ranks, just {members_text(stored)}; --rank 0- writes all")
    return stored


def _every_step(run: RunFolder, rank: int) -> list[Event]:
    """A generated run stores its step once, however often it is to be repeated."""
    events = events_for(run, rank)
    if not events or not _is_generated(run):
        return events
    awaited = {number for event in events for number in event.after}
    ends = [event.event for event in events if event.event not in awaited]
    size, steps = len(events), events[-1].step + 1
    return events + [
        event._replace(
            event=event.event + repeat * size,
            step=event.step + repeat * steps,
            after=[n + repeat * size for n in event.after or [end - size for end in ends]],
        )
        for repeat in range(1, _about(run).get("steps") or 1)
        for event in events
    ]


def _write_lines(file: Path, lines: Iterable[str]) -> int:
    with written_whole(file) as stream:
        return sum(bool(stream.write(f"{line}\n".encode())) for line in lines)


def _as_run(run: RunFolder, ranks: list[int], out: Path | None, force: bool) -> tuple[Path, int]:
    if out is not None and out.is_file():
        raise InputError(f"{out}: is a file, and a run is a folder; choose another name")
    numbers = run.manifest["numbers"]["events"]
    folder = create_workload(out, run.folder.name, force, _about(run), numbers)
    count = 0
    for rank in ranks:
        events = events_for(run, rank)
        write_events(folder, rank, events, run.notices() if rank == ranks[0] else ())
        count += len(events)
    return folder, count


def _as_chakra(run: RunFolder, ranks: list[int], out: Path, force: bool) -> int:
    writer = ChakraWriter()
    if is_one_file := out.suffix == ".et":
        files, earlier = [out], [out]
    elif out.is_file():
        raise InputError(f"{out}: is a file; give a folder, or a name that ends in .et")
    else:
        files = [out / f"workload.{rank}.et" for rank in ranks]
        earlier = [f for f in out.glob("*") if _TRACE.fullmatch(f.name) or f.name == _GROUPS]
    for file in earlier:
        check_replaceable(file, force)
    count = 0
    for rank, file in zip(ranks, files, strict=True):
        events = _every_step(run, rank)
        with written_whole(file) as stream:
            writer.write(stream, rank, events)
        count += len(events)
    if not is_one_file:
        for file in set(earlier) - set(files):  # A simulator would take them for this job's.
            file.unlink()
        _write_lines(out / _GROUPS, [json.dumps(writer.groups())])
    return count
