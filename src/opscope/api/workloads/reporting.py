"""Workloads, predictions and plans as sections of a page."""

from collections.abc import Sequence

import pyarrow as pa

from opscope.api.workloads.prediction_views import reading
from opscope.api.workloads.recorded_runs import Recording, read_recording
from opscope.comm.anatomy import parameter_count
from opscope.comm.recording.journal import journal_file, journal_files, read_journal
from opscope.comm.recording.transcribing import events_in
from opscope.comm.replaying.results import summarise
from opscope.comm.saved import job_of
from opscope.comm.viewing.rows import rows_in, steady_rows
from opscope.comm.viewing.timing import timing_of
from opscope.comm.viewing.tracks import clocked_track
from opscope.comm.viewing.traffic import Traffic
from opscope.report.page.cards import Remark, Section
from opscope.report.replays import render_failure
from opscope.report.sections.comm.plans import plan_section
from opscope.report.sections.comm.predictions import prediction_section
from opscope.report.sections.comm.workloads import Workload, workload_section
from opscope.report.sections.origin import notices_of, origin_facts
from opscope.report.text import short_path
from opscope.report.workloads import render_job
from opscope.store.run import RunFolder
from opscope.store.workloads import event_batch

# A timeline takes ranks until it has so many of either.
_MOST_RANKS, _MOST_EVENTS = 8, 1_000_000


def section_of_workload(run: RunFolder) -> Section:
    path, about = short_path(run.folder), run.manifest.get("workload") or {}
    replay = summarise(run) if about.get("source") == "replayed" else None
    recording = read_recording(run) if _may_hang(run) else Recording({}, None, False)
    hang = recording.hang
    suspects = [replay.slow.rank] if replay and replay.slow else []
    suspects += [*hang.culprits[:2], hang.stalls[0].entered[0].rank] if hang else []
    rows = _rows_of_ranks(run, suspects)
    if not rows:
        failures = [render_failure(replay.failure)] if replay and replay.failure else []
        remarks = [Remark(text, tone="warn") for text in ("It holds no events.", *failures)]
        facts, notices = origin_facts(run.manifest), notices_of(run)
        return Section(kind="workload", title=path, facts=facts, remarks=remarks, notices=notices)

    rank, own = next(iter(rows.items()))
    step_number, steady = steady_rows(own)
    job = job_of(run) if replay is None else None
    workload = Workload(
        path,
        run.manifest,
        run.notices() if hang else notices_of(run),
        rank,
        held_ranks=len(run.ranks()),
        step_number=step_number,
        step=Traffic(steady, replay.rows if replay else ()),
        whole=Traffic(own) if len(steady) < len(own) else None,
        timing=timing_of(run, rows, _clock_offsets(run, list(rows))),
        job=render_job(job, parameter_count(job.model))[:2] if job else [],
        replay=replay,
        hang=hang,
        is_live=recording.is_live,
    )
    return workload_section(workload)


def section_of_prediction(run: RunFolder) -> Section:
    rows = {rank: rows_in(run.batches("events", rank)) for rank in run.ranks()}
    tracks = {rank: clocked_track(own, detail="micro_batch") for rank, own in rows.items() if own}
    with reading(run):
        return prediction_section(short_path(run.folder), run.manifest, tracks)


def section_of_plan(run: RunFolder) -> Section:
    with reading(run):
        return plan_section(short_path(run.folder), run.manifest)


def _may_hang(run: RunFolder) -> bool:
    """Journals are slow to read, and those of ranks that all finished tell of no hang."""
    if not journal_files(run.folder):
        return False
    states = run.table("events", ["state"])["state"].unique().to_pylist()
    return "entered" in states or not run.is_whole()


def _rows_of_ranks(run: RunFolder, suspects: Sequence[int]) -> dict[int, pa.Table]:
    """Take the first rank and the suspects, and then others from all over the world."""
    ranks = run.ranks()
    spread = ranks[:: -(-len(ranks) // _MOST_RANKS) or 1]
    found: dict[int, pa.Table] = {}
    for rank in dict.fromkeys([*ranks[:1], *(r for r in suspects if r in ranks), *spread]):
        if len(found) == _MOST_RANKS or sum(map(len, found.values())) >= _MOST_EVENTS:
            break
        if rows := _rows_of(run, rank):
            found[rank] = rows
    return found


def _rows_of(run: RunFolder, rank: int) -> pa.Table:
    """A rank that is still being recorded has only its journal."""
    rows, file = rows_in(run.batches("events", rank)), journal_file(run.folder, rank)
    if not rows and file.exists() and (journal := read_journal(file)):
        return rows_in([event_batch(events_in(journal), rank)])
    return rows


def _clock_offsets(run: RunFolder, ranks: Sequence[int]) -> dict[int, int]:
    """A recorded rank counts from the start of its own journal."""
    files = {rank: journal_file(run.folder, rank) for rank in ranks}
    headers = {
        r: read_journal(file, only_header=True) for r, file in files.items() if file.exists()
    }
    epochs_ns = {rank: header.epoch_ns for rank, header in headers.items() if header}
    return {rank: epoch_ns - min(epochs_ns.values()) for rank, epoch_ns in epochs_ns.items()}
