"""Tells the steps of a journal apart."""

from collections import Counter
from collections.abc import Sequence

from opscope.comm.recording.journal import Entry, Mark, Moment, Wait
from opscope.store.events import NO_STEP, TRANSFERS

Timeline = Sequence[Entry | Wait | Mark]


def steps_of(timeline: Timeline) -> list[int]:
    """Return the step of each record.

    An optimiser closes a step, but what follows it at once is still part of it: ZeRO's gather, the
    average of the loss. The next begins when the model is called or, in a pipeline, receives.
    """
    moments = Counter(record.moment for record in timeline if isinstance(record, Mark))
    closing = _closing_moment(timeline, moments)
    if closing is None:
        return [0] * len(timeline)

    steps, step, is_closed = [], NO_STEP, True
    # For each step, where it was last closed.
    closed_at: dict[int, int] = {}
    has_sent = False
    for position, record in enumerate(timeline):
        if is_closed and _can_begin(record, has_model="forward" in moments):
            # With no optimiser, a pass that sends nothing is taken for a micro-batch.
            if closing == "backward_end" and step != NO_STEP and not has_sent:
                del closed_at[step]
            else:
                step += 1
            is_closed = has_sent = False
        has_sent |= isinstance(record, Entry)
        if isinstance(record, Mark) and record.moment == closing:
            closed_at[step], is_closed = position, True
        steps.append(step)
    if closing == "backward_end" and not has_sent:
        closed_at.pop(step, None)
    if not closed_at:
        return [NO_STEP] * len(steps)

    end = _end_of_last_step(timeline, steps, closed_at)
    # A step that a kill cut short is as little a step as an evaluation after the last one is.
    return steps[:end] + [NO_STEP] * (len(steps) - end)


def _closing_moment(timeline: Timeline, moments: Counter[Moment]) -> Moment | None:
    if "forward" not in moments:
        # Nothing marks off the set-up, so only a second step can be told from the rest.
        return "optimizer" if moments["optimizer"] > 1 else None
    if "optimizer" in moments:
        return "optimizer"
    # Without an optimiser, nothing tells a pipeline's steps from its micro-batches.
    if any(isinstance(record, Entry) and record.op in TRANSFERS for record in timeline):
        return None
    return "backward_end" if "backward_end" in moments else "forward"


def _can_begin(record: Entry | Wait | Mark, has_model: bool) -> bool:
    if isinstance(record, Entry):
        return record.op in TRANSFERS or not has_model
    return isinstance(record, Mark) and record.moment == ("forward" if has_model else "backward")


def _end_of_last_step(timeline: Timeline, steps: list[int], closed_at: dict[int, int]) -> int:
    """Find where the last step stops repeating the one before, and the program winds up."""
    last = max(closed_at)

    def tail(step: int) -> list[int]:
        after = range(closed_at[step] + 1, len(steps))
        return [p for p in after if steps[p] == step and not isinstance(timeline[p], Wait)]

    def shape(position: int) -> object:
        record = timeline[position]
        return (record.op, record.group) if isinstance(record, Entry) else None

    ours = tail(last)
    usual = [shape(position) for position in tail(last - 1)] if last - 1 in closed_at else None
    for count, position in enumerate(ours):
        is_unusual = usual is not None and usual[count : count + 1] != [shape(position)]
        if is_unusual or shape(position) is None:
            return position
    return len(steps) - steps[::-1].index(last)
