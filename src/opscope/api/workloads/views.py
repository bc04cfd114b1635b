"""What there is to say about a stored workload, as data and as lines."""

from opscope.api.show_kinds import View
from opscope.api.workloads.recorded_runs import read_recording
from opscope.comm.recording.journal import journal_files
from opscope.comm.recording.transcribing import events_in
from opscope.comm.steady import steady_step
from opscope.comm.totals import totals_of
from opscope.messages import counted
from opscope.report.hangs import render_hang
from opscope.report.text import next_command, short_path
from opscope.report.workloads import render_totals
from opscope.store.events import COMPUTE, NO_STEP, Event
from opscope.store.run import RunFolder
from opscope.store.workloads import read_events

USUAL_ROWS = 24


def view_of_workload(run: RunFolder, limit: int = USUAL_ROWS, may_hang: bool = True) -> View:
    about = run.manifest.get("workload") or {}
    if about.get("source") == "replayed":
        return _view_of_replay(run, limit)
    if about.get("source") == "recorded" and (journal_files(run.folder) or not run.ranks()):
        return _view_of_recording(run, may_hang)
    rank = next(iter(run.ranks()), 0)
    numbers = run.manifest["numbers"]["events"]
    data, lines = _totals(read_events(run, rank), rank, numbers, about.get("source") == "generated")
    # Another tool's file that has been run for real is there to be looked at.
    is_result = about.get("source") == "imported" and numbers == "measured"
    report = next_command("report", short_path(run.folder))
    suggestion = report if is_result else _suggestion(run, about.get("world_size"))
    return {"folder": run.folder} | data, [*lines, suggestion]


def _view_of_replay(run: RunFolder, limit: int) -> View:
    from opscope.comm.replaying.results import summarise
    from opscope.report.replays import render_replay

    summary, folder = summarise(run), short_path(run.folder)
    if summary.name == "sweep":
        suggestion = next_command("comm", "measure", "--replay", folder)
    else:
        suggestion = next_command("report", folder)
    data = {"folder": run.folder, "numbers": "measured", **vars(summary)}
    return data, [*render_replay(summary, limit), suggestion]


def _view_of_recording(run: RunFolder, may_hang: bool) -> View:
    journals, hang, is_live = read_recording(run, may_hang)
    if not journals:
        return {"folder": run.folder, "collectives": []}, ["Nothing has been recorded yet."]
    first = next(iter(journals.values()))
    totals, lines = _totals(events_in(first), first.rank, "measured")
    data = {"folder": run.folder, "world_size": first.world_size, "is_fake": first.is_fake}
    data |= totals | {"hang": hang and vars(hang) | {"culprits": hang.culprits}}
    if hang:
        return data, render_hang(hang, is_live)
    others = "pretended ranks" if first.is_fake else "ranks"
    state = " (still running)" if is_live and may_hang else ""
    title = f"{counted(totals['steps'], 'step')} on {first.world_size:,} {others}{state}"
    return data, [title, *lines, _suggestion(run, None if first.is_fake else first.world_size)]


def _totals(events: list[Event], rank: int, numbers: str, is_one_step: bool = False) -> View:
    step = steady_step(event.step for event in events)
    steady = events if is_one_step else [event for event in events if event.step == step]
    totals = totals_of((event, 1) for event in steady)
    outside = sum(event.step == NO_STEP and event.op != COMPUTE for event in events)
    steps = len({event.step for event in events} - {NO_STEP})
    data = {"rank": rank, "steps": steps, "steady_step": step, "numbers": numbers}
    if totals:
        when = "one step" if is_one_step else f"step {step}"
        title = f"Rank {rank} in {when} ({numbers}; bytes count full buffers):"
        lines = [title, *render_totals(totals)]
    else:
        lines = [f"Rank {rank} sent nothing in a step."]
    if outside:
        lines.append(f"and {counted(outside, 'call')} before the first step or after the last")
    return data | {"collectives": totals}, lines


def _suggestion(run: RunFolder, world_size: int | None) -> str:
    folder = short_path(run.folder)
    if world_size is not None and 1 < world_size <= 8:
        return next_command("comm", "replay", folder, "--nproc", str(world_size))
    return next_command("comm", "replay", folder, "--nproc", "2", "--scale", "0.01")
