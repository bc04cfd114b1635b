"""Generating a workload and storing it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opscope.comm.anatomy import parameter_count
from opscope.comm.blocks import Block
from opscope.comm.flags import TIME_SOURCES, Flags, switched_on
from opscope.comm.generating.holdings import holdings_of
from opscope.comm.generating.stage import layer_counts
from opscope.comm.generating.step import step_of
from opscope.comm.job import Job
from opscope.comm.saved import check_storable, compute_rows
from opscope.comm.totals import Total, totals_of
from opscope.errors import InputError
from opscope.messages import size_text
from opscope.store.events import COMPUTE, Event
from opscope.store.host_memory import host_bytes
from opscope.store.workloads import create_workload, write_events

Timer = Callable[[Event], int]

# Whatever reads a rank's events holds them all, at about this much each.
_BYTES_PER_EVENT = 600


@dataclass(frozen=True)
class Generated:
    folder: Path
    job: Job
    rank: int
    parameters: int
    rank_parameters: int
    layers_per_chunk: list[int]
    events: int
    flops: int
    compute_ns: int | None
    collectives: list[Total]


def generate(job: Job, flags: Flags, out: Path | None, force: bool) -> Generated:
    """Store one steady step of a rank, and the job from which any other rank's follows."""
    rank, (timer, origin) = flags.get("rank", 0), _timer_of(job, flags)
    step = step_of(job, rank)
    _check_fits(step)
    about = {
        "source": "generated",
        "world_size": job.layout.world_size,
        "steps": job.steps,
        "job": job.as_dict(),
    }
    if timer:
        times = {event: timer(event) for event in _kernels(job, step)}
        step = step.mapped(lambda e: e._replace(duration_ns=times[e]) if e in times else e)
        about |= {"compute_ns": compute_rows(times), **origin}
    check_storable(step.tally)
    has_model = job.frame != "collective_test"
    folder = create_workload(
        out, job.model.name if has_model else "sweep", force, about, "predicted"
    )
    write_events(folder, rank, step.unfold())

    held, tally = holdings_of(job, rank), step.tally.items()
    return Generated(
        folder,
        job,
        rank,
        parameters=parameter_count(job.model) if has_model else 0,
        rank_parameters=held.dense + held.expert,
        layers_per_chunk=layer_counts(job) if has_model else [],
        events=step.size,
        flops=sum((event.flops or 0) * count for event, count in tally),
        compute_ns=sum((e.duration_ns or 0) * count for e, count in tally) if timer else None,
        collectives=totals_of(tally),
    )


def _timer_of(job: Job, flags: Flags) -> tuple[Timer | None, dict[str, str]]:
    """Return it with what the manifest says of where its times come from."""
    source = next(iter(switched_on(flags, (*TIME_SOURCES, "cluster"))), None)
    if source is None:
        return None, {}
    # Imported only now, to keep a workload without times quick.
    from opscope.api.workloads.compute_times import cluster_named, compute_timer

    cluster = {"cluster": cluster_named(flags["cluster"]).name} if source == "cluster" else {}
    return compute_timer(job, flags), {"compute_from": source, **cluster}


def _kernels(job: Job, step: Block) -> set[Event]:
    """The compute events of every rank. Only stages, and unevenly loaded experts, differ."""
    layout = job.layout
    shares = range(0, layout.etp * layout.ep, layout.etp) if job.model.experts else [0]
    ranks = (stage * layout.stage_size + share for stage in range(layout.pp) for share in shares)
    steps = [step, *(step_of(job, rank) for rank in ranks)]
    return {event for some in steps for event in some.tally if event.op == COMPUTE}


def _check_fits(step: Block) -> None:
    memory = host_bytes()
    if step.size * _BYTES_PER_EVENT > memory:
        raise InputError(
            f"a step has {step.size:,} events on this rank, which take about "
            f"{size_text(step.size * _BYTES_PER_EVENT)}, and this machine has {size_text(memory)}; "
            "lower --global_batch, or raise --world_size"
        )
