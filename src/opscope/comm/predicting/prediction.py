"""A step's time, where it goes, and the memory that it needs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from opscope.comm.anatomy import active_parameter_count
from opscope.comm.blocks import Block, Node, joined
from opscope.comm.generating.step import step_of
from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.memory import Memory, memory_of
from opscope.comm.predicting.pricing import Prices, Timer, prices_of
from opscope.comm.predicting.simulation import Simulator
from opscope.comm.predicting.timeline import Cost, Timeline
from opscope.store.events import COMPUTE, TRANSFERS, Event, members_text


@dataclass(frozen=True)
class Prediction:
    step_s: float
    # Where the step goes on the rank that computes most. The three add up to `step_s`.
    rank: int
    compute_s: float
    exposed_s: dict[str, float]
    bubble_s: float
    model_flops: float | None  # of a step, for each device
    memory: Memory | None  # of the rank that needs most
    timelines: dict[int, Timeline]


def steps_of(job: Job, like_rank: int = 0) -> dict[int, Block]:
    """Return the step of one rank in each stage, which stands for the others there."""
    ranks = range(like_rank % job.layout.stage_size, job.layout.world_size, job.layout.stage_size)
    return {rank: step_of(job, rank) for rank in ranks}


def stored_step(events: Iterable[Event], cluster: Cluster) -> Block:
    """A file may not say who is in a group, which is then taken to be a node."""
    node = members_text(range(cluster.devices_per_node))
    placed = (e._replace(members=node) if is_unplaced(e) else e for e in events)
    return Block(tuple(Node(event, tuple(event.after)) for event in placed))


def is_unplaced(event: Event) -> bool:
    return event.op not in (COMPUTE, *TRANSFERS) and not event.members


def predict_job(job: Job, cluster: Cluster, timer: Timer | None = None) -> Prediction:
    """`timer` gives compute events their seconds, in place of the cluster's description."""
    prices = prices_of(job, cluster.device)
    if timer:
        prices = prices._replace(compute_s=timer)
    steps = steps_of(job)
    is_training = job.frame not in ("inference", "collective_test")
    flops = _training_flops(job) if is_training else _event_flops(steps)
    return _predict(steps, Simulator(cluster, prices), flops, worst_memory(job, steps))


def worst_memory(job: Job, steps: Mapping[int, Block] | None = None) -> Memory:
    needs = (memory_of(job, rank, step) for rank, step in (steps or steps_of(job)).items())
    return max(needs, key=lambda need: need.total)


def predict_steps(steps: Mapping[int, Block], cluster: Cluster, timer: Timer) -> Prediction:
    """Predict from events alone, as those of a recording. They do not tell what memory holds."""
    return _predict(steps, Simulator(cluster, Prices(timer)), None, None)


def _predict(
    steps: Mapping[int, Block], simulator: Simulator, flops: float | None, memory: Memory | None
) -> Prediction:
    timelines = simulator.play(steps)
    step_s = max(max(timeline.ends, default=0.0) for timeline in timelines.values())
    rank = max(timelines, key=lambda rank: timelines[rank].compute_s)
    _, compute_s, exposed_s, *_ = timelines[rank].total()
    exposed_s = dict(sorted(exposed_s.items(), key=lambda item: -item[1]))
    idle_s = step_s - compute_s - sum(exposed_s.values())
    bubble_s = idle_s if idle_s > 1e-9 * step_s else 0.0
    return Prediction(step_s, rank, compute_s, exposed_s, bubble_s, flops, memory, timelines)


def _training_flops(job: Job) -> float:
    """Count as PaLM and Korthikanti et al. do: no recomputation, and attention with no mask."""
    model = job.model
    looked_up = (model.positions + (0 if model.tied else model.vocab_size)) * model.hidden_size
    attention = model.layers * model.heads * (model.head_dim + model.value_dim) * job.seq_length
    per_token = 6 * (active_parameter_count(model) - looked_up + attention)
    return per_token * job.global_batch * job.seq_length / job.layout.world_size


def _event_flops(steps: Mapping[int, Block]) -> float | None:
    counted = (item for step in steps.values() for item in step.tally.items())
    flops = sum(count * (e.flops or 0) for e, count in counted if e.kind != "elementwise")
    return flops / len(steps) or None


def schedule_of(timeline: Timeline) -> Iterator[Event]:
    """List a rank's step with its times. A stage's pass over a micro-batch is one event."""
    numbers: list[int] = []  # of each node's last event
    rows = zip(timeline.block.nodes, timeline.costs, timeline.starts, timeline.ends, strict=True)
    for (what, awaited, prefix, micro_batch), cost, start_s, end_s in rows:
        after = tuple(numbers[position] for position in awaited)
        number = numbers[-1] if numbers else -1
        for event, until_s in _passes(what, cost, start_s, end_s):
            number += 1
            start_ns, end_ns = round(start_s * 1e9), round(until_s * 1e9)
            yield event._replace(
                path=joined(prefix, event.path),
                event=number,
                after=after,
                micro_batch=event.micro_batch if micro_batch is None else micro_batch,
                start_ns=start_ns,
                end_ns=end_ns,
                duration_ns=end_ns - start_ns,
            )
            after, start_s = (number,), until_s
        numbers.append(number)


def _passes(
    what: Event | Block, cost: Cost, start_s: float, end_s: float
) -> list[tuple[Event, float]]:
    """Return them with their ends. Under FSDP and ZeRO, a block holds both of a micro-batch's."""
    if not isinstance(what, Block):
        return [(what, end_s)]
    phases = [event.phase for event in what.tally]
    if "backward" not in phases:
        return [(Event(COMPUTE, phase=phases[0]), end_s)]
    backward = Event(COMPUTE, phase="backward"), end_s
    if "forward" in phases and cost.turn_s:
        return [(Event(COMPUTE, phase="forward"), start_s + cost.turn_s), backward]
    return [backward]
