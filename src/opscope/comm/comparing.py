"""Whether two workloads send the same in a steady step, rank by rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opscope.comm.choosing import Chooser
from opscope.comm.saved import events_for, job_of
from opscope.comm.steady import steady_events
from opscope.comm.tallies import Cell, Difference, Row, cells
from opscope.errors import InputError
from opscope.ops.selector import Selector
from opscope.store.events import COMPUTE, Event, group_size, members_text
from opscope.store.run import RunFolder


@dataclass(frozen=True)
class WorkloadChanges:
    """The rows are those of `rank`: the first that differs, or else the first."""

    reference: Path
    candidate: Path
    numbers: tuple[str, str]  # whether each side's times are measured or predicted
    ranks: list[int]
    differing_ranks: list[int]
    rank: int
    rows: list[Row]
    by_layer: list[Row]
    first: Difference | None
    notices: list[str]

    @property
    def verdict(self) -> str:
        return "identical" if self.first is None else "differs"

    @property
    def culprit(self) -> str | None:
        """The path of the first collective that differs."""
        return None if self.first is None else self.first.event.path


def compare_workloads(
    reference: RunFolder,
    candidate: RunFolder,
    only: Sequence[Selector] = (),
    ignore: Sequence[Selector] = (),
) -> WorkloadChanges:
    runs = reference, candidate
    sources = {_source(run) for run in runs}
    notices = [f"{run.folder}: {text}" for run in runs for text in run.notices()]
    notices += [f"{run.folder}: its recording did not finish" for run in runs if not run.is_whole()]
    chooser = Chooser(only, ignore)
    pairs = _rank_pairs(reference, candidate, notices)
    shown: WorkloadChanges | None = None
    differing = []
    for ranks in pairs:
        ours, theirs = (
            chooser.take(_step(run, rank), rank) for run, rank in zip(runs, ranks, strict=True)
        )
        totals = cells(ours, _renamed(theirs, ours, notices))
        layers = [cell.by_layer() for cell in totals]
        first = _first_difference(totals, layers, are_alike=len(sources) == 1)
        differing += [ranks[1]] if first else []
        if shown is None or (first and not shown.first):
            shown = WorkloadChanges(
                reference.folder,
                candidate.folder,
                (reference.manifest["numbers"]["events"], candidate.manifest["numbers"]["events"]),
                [rank for _, rank in pairs],
                differing,
                ranks[1],
                [cell.row for cell in totals],
                [cell.row for divided in layers for cell in divided],
                first,
                notices,
            )
    chooser.require_matches()
    assert shown is not None
    return replace(shown, notices=list(dict.fromkeys(notices)))


def _source(run: RunFolder) -> str:
    about = run.manifest.get("workload", {})
    return str(about.get("source_format") or about.get("source"))


def _step(run: RunFolder, rank: int) -> list[Event]:
    events = events_for(run, rank)
    step = events if _source(run) == "generated" else steady_events(events)
    return [event for event in step if event.op != COMPUTE and group_size(event) != 1]


def _rank_pairs(
    reference: RunFolder, candidate: RunFolder, notices: list[str]
) -> list[tuple[int, int]]:
    ours, theirs = stored = reference.ranks(), candidate.ranks()
    for run, ranks in zip((reference, candidate), stored, strict=True):
        if not ranks:
            raise InputError(
                f"{run.folder}: it holds no rank's events; record or generate it again"
            )
    if len(ours) == len(theirs) == 1 and _source(reference) == _source(candidate):
        notices += [f"rank {ours[0]} is compared with rank {theirs[0]}"] if ours != theirs else []
        return [(ours[0], theirs[0])]

    def available(run: RunFolder) -> set[int]:
        job = job_of(run) if _source(run) == "generated" else None
        return set(range(job.layout.world_size) if job else run.ranks())

    both = available(reference) & available(candidate)
    wanted = sorted({*ours, *theirs})
    if not both.intersection(wanted):
        raise InputError(
            f"{reference.folder} has rank {ours[0]}, and {candidate.folder} has rank {theirs[0]}; "
            "give workloads with a rank in common"
        )
    if left_out := [rank for rank in wanted if rank not in both]:
        notices.append(f"ranks that just one has are not compared: {members_text(left_out)}")
    return [(rank, rank) for rank in wanted if rank in both]


def _renamed(events: list[Event], reference: list[Event], notices: list[str]) -> list[Event]:
    """The same ranks may be `dp` to one and `world` to the other."""
    ours, theirs = ({event.group for event in side} for side in (reference, events))
    names = {e.members: e.group for e in reference if e.members and e.group not in theirs}
    changes: dict[tuple[str | None, str | None], str | None] = {
        (e.group, e.members): names[e.members]
        for e in events
        if e.group not in ours and e.members in names
    }
    notices += [
        f"the candidate's {old} is the reference's {new}" for (old, _), new in changes.items()
    ]
    return [e._replace(group=changes.get((e.group, e.members), e.group)) for e in events]


def _first_difference(
    totals: list[Cell], layers: list[list[Cell]], are_alike: bool
) -> Difference | None:
    """Totals decide. Only workloads that were made alike must also agree in each layer and size.

    A bucket of gradients has no one layer, so a recorder and a generator may well label it apart.
    """
    found = []
    for total, divided in zip(totals, layers, strict=True):
        if total.row.differs or are_alike:
            for cell in divided or [total]:
                if cell.row.differs or (are_alike and cell.sizes_differ()):
                    found.append(cell.first_difference())
    return min(filter(None, found), key=lambda each: each.event.event, default=None)
