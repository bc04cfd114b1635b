"""What there is to replay, from a job, its flags or a stored workload, fitted to the launch."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opscope.api.runs import open_workload
from opscope.api.workloads.compute_times import compute_timer
from opscope.comm.building import build_job
from opscope.comm.flags import Flags
from opscope.comm.generating.step import events_of_rank
from opscope.comm.job import Job
from opscope.comm.replaying.fitting import mirrored, scaled
from opscope.comm.replaying.task import Settings, Task
from opscope.comm.saved import events_for, job_of
from opscope.comm.steady import steady_events
from opscope.errors import InputError
from opscope.formats.aiob import compute_text
from opscope.messages import counted, say
from opscope.store.events import COMPUTE, Event
from opscope.store.launch import current_launch
from opscope.store.run import RunFolder

EventsOf = Callable[[int], list[Event]]

_USUAL_REPEATS = 3


def task_of_job(job: Job, flags: Flags, settings: Settings, size: int) -> Task:
    name = _name_of(job)
    source = functools.partial(events_of_rank, job)
    events_of = _fitted(name, source, range(job.layout.world_size), job.layout.world_size, size)
    return _task(name, events_of, job, job.layout.world_size, flags, settings, size)


def task_of_flags(flags: Flags, settings: Settings, size: int) -> Task:
    return task_of_job(build_job({"world_size": size} | flags, _say_once), flags, settings, size)


def task_of_file(path: Path, flags: Flags, settings: Settings, size: int) -> Task:
    run = open_workload(path, size)
    about, job = run.manifest.get("workload") or {}, job_of(run)
    source, world_size = about.get("source"), about.get("world_size") or size
    for notice in run.notices():
        _say_once(f"{path}: {notice}")
    # A file, and a run on a pretended world, hold one rank, which stands for all.
    is_alone = source == "imported" or about.get("is_fake")
    held = run.ranks()[:1] if is_alone else range(world_size)

    def stored(rank: int) -> list[Event]:
        events = events_for(run, rank)
        return events if source == "generated" else _one_step(run, events, rank)

    events_of = _fitted(str(path), stored, held, world_size, size)
    name = _name_of(job) if job else about.get("name", path.name)
    return _task(name, events_of, job, world_size, flags, settings, size)


def _name_of(job: Job) -> str:
    return "sweep" if job.frame == "collective_test" else job.model.name


def _one_step(run: RunFolder, events: list[Event], rank: int) -> list[Event]:
    step = steady_events(events)
    if not step or any(event.state == "entered" for event in step):
        raise InputError(
            f"{run.folder}: rank {rank} has no finished step to replay; "
            f"`opscope show {run.folder}` says where it stopped"
        )
    return step


def _fitted(
    name: str, source: EventsOf, held: Sequence[int], world_size: int, size: int
) -> EventsOf:
    if len(held) == world_size == size:
        return source
    if not held:
        raise InputError(f"{name}: it holds no rank's events; record or generate it again")
    return lambda rank: mirrored(source(held[0]), held[0], rank, size)


def _task(
    name: str,
    events_of: EventsOf,
    job: Job | None,
    world_size: int,
    flags: Flags,
    settings: Settings,
    size: int,
) -> Task:
    if world_size != size and settings.scale is None:
        raise InputError(
            f"{name} is for world_size={world_size}, and {counted(size, 'rank')} were launched; "
            f"launch {world_size}, or add --scale 1 (or less) to fold its groups onto {size}"
        )
    if settings.compute == "kernels" and job is None:
        raise InputError(f"--compute kernels: {name} has times but no shapes; use --compute wait")

    def sized(rank: int) -> list[Event]:
        events = events_of(rank)
        return [scaled(e, settings.scale) for e in events] if settings.scale else events

    def timed(events: list[Event], measured: str | None) -> list[Event]:
        timer = (lambda _: 0) if settings.compute == "none" else _timer(job, flags, measured)
        if timer is None:
            return events
        scale = settings.scale or 1
        return [
            e._replace(duration_ns=round(timer(e) * scale)) if e.op == COMPUTE else e
            for e in events
        ]

    is_sweep = job is not None and job.frame == "collective_test"
    stored = job.steps if job and job.steps > 1 else None
    repeats = flags.get("epoch_num") or stored or (1 if is_sweep else _USUAL_REPEATS)
    is_as_generated = job is not None and world_size == size and settings.scale in (None, 1)
    about: dict[str, Any] = {"job": job.as_dict()} if job and is_as_generated else {}
    about["full_world_size"] = world_size
    measure = functools.partial(_measured, job, flags)
    return Task(name, sized, measure, timed, repeats, about, job.model if job else None)


def _measured(job: Job | None, flags: Flags) -> str | None:
    """Answer `--aiob_enable` with the text of a compute file. The timer refuses its misuse."""
    has_other_source = flags.get("comp_filepath") or "compute_time" in flags
    if has_other_source or not flags.get("aiob_enable"):
        return None
    if job is None or job.frame == "collective_test":
        return None
    from opscope.api.workloads.measuring import measure_for_workload

    return compute_text(measure_for_workload(job))


def _timer(job: Job | None, flags: Flags, measured: str | None) -> Callable[[Event], int] | None:
    if measured is None:
        return compute_timer(job, flags)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file:
        print(measured, file=file, flush=True)
        return compute_timer(job, flags | {"comp_filepath": file.name})


def _say_once(text: str) -> None:
    if not current_launch().rank:
        say(text)
