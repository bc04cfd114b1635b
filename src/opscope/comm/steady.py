"""The one step that stands for a run of many."""

from collections.abc import Iterable, Sequence

from opscope.store.events import NO_STEP, Event


def steady_step(numbers: Iterable[int]) -> int | None:
    """Choose a late step, by a rule that gives every rank the same answer.

    DDP rebuilds its buckets in the second step, ZeRO-3 learns to prefetch in the first two, and
    the last may have a smaller batch.
    """
    steps = sorted(set(numbers) - {NO_STEP})
    if not steps:
        return None
    return steps[-2] if len(steps) > 3 else steps[-1]


def steady_events(events: Sequence[Event]) -> list[Event]:
    """Return that step as a workload of its own, numbered from 0."""
    step = steady_step(event.step for event in events)
    chosen = [event for event in events if event.step == step]
    numbers = {event.event: number for number, event in enumerate(chosen)}
    return [
        event._replace(
            event=number, step=0, after=tuple(numbers[n] for n in event.after if n in numbers)
        )
        for number, event in enumerate(chosen)
    ]
