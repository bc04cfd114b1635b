"""Turns a journal into the events of a workload."""

from opscope.comm.recording.journal import Entry, Journal, Mark, Wait
from opscope.comm.recording.naming import GroupNames
from opscope.comm.recording.steps import steps_of
from opscope.store.events import COMPUTE, NO_STEP, TRANSFERS, Event, members_text

# A shorter gap is the launch itself, and joins the next stretch of compute.
_LEAST_COMPUTE_NS = 100_000
# Sends and receives that are launched closer together than this are one batch.
_BATCH_NS = 5_000_000


def events_in(journal: Journal) -> list[Event]:
    transcript = _Transcript(journal)
    for record, step in zip(journal.timeline, steps_of(journal.timeline), strict=True):
        transcript.add(record, step)
    unfinished = {transcript.numbers[entry] for entry in unfinished_entries(journal)}
    events = [
        e._replace(state="entered", end_ns=None, duration_ns=None) if e.event in unfinished else e
        for e in transcript.events
    ]
    if journal.is_fake:
        return [e._replace(start_ns=None, end_ns=None, duration_ns=None) for e in events]
    return events


def unfinished_entries(journal: Journal) -> list[int]:
    """List the entries that the rank is, or was at its end, blocked in."""
    waiting: set[int] = set()
    finished: set[int] = set()
    for wait in (record for record in journal.timeline if isinstance(record, Wait)):
        if wait.is_over:
            waiting.difference_update(wait.entries)
            finished.update(() if wait.is_inferred else wait.entries)
        else:
            waiting.update(wait.entries)
    if journal.timeline and isinstance(journal.timeline[-1], Entry):
        waiting.add(len(journal.entries) - 1)
    return sorted(waiting - finished)


class _Transcript:
    def __init__(self, journal: Journal) -> None:
        self.events: list[Event] = []
        # The event of each entry.
        self.numbers: list[int] = []
        self._names = GroupNames(journal)
        self._members = [members_text(group.ranks) for group in journal.groups]
        waits = (record for record in journal.timeline if isinstance(record, Wait))
        self._seen_waits = {entry for w in waits if not w.is_inferred for entry in w.entries}
        self._finished: set[int] = set()
        # What the program has waited for since it last computed.
        self._frontier: list[int] = []
        # Transfers whose handle is their batch's, which nobody is seen to wait for.
        self._batch: list[int] = []
        self._previous: Entry | Wait | Mark | None = None
        self._busy_since_ns: int | None = None
        self._step, self._phase, self._path = NO_STEP, "optimizer", ""

    def add(self, record: Entry | Wait | Mark, step: int) -> None:
        if not (isinstance(record, Entry) and self._extends_batch(record)):
            self._frontier += self._batch
            self._batch = []
        if isinstance(record, Entry):
            self._enter(record, step)
        elif isinstance(record, Wait):
            self._wait(record)
        else:
            self._compute_until(record.time_ns)
            is_pass = record.moment in ("forward", "backward")
            self._phase, self._path = record.moment if is_pass else "optimizer", ""
        self._step, self._previous = step, record

    def _extends_batch(self, entry: Entry) -> bool:
        last = self._previous
        return (
            isinstance(last, Entry)
            and all(e.op in TRANSFERS and e.is_async for e in (last, entry))
            and entry.time_ns - last.time_ns < _BATCH_NS
        )

    def _enter(self, entry: Entry, step: int) -> None:
        self._path = entry.path or ""
        if not self._extends_batch(entry):
            self._compute_until(entry.time_ns)
        number = len(self.events)
        # A pipeline's receives and a batch's broadcast come between the passes.
        is_between = entry.phase == "optimizer" and entry.op in TRANSFERS
        event = Event(
            op=entry.op,
            path=self._path,
            phase="forward" if is_between else entry.phase,
            group=self._names.of(entry),
            members=self._members[entry.group],
            dtype=entry.dtype,
            bytes=entry.bytes,
            peer=entry.peer,
            send_splits=entry.sent,
            recv_splits=entry.received,
            state="done",
            start_ns=entry.time_ns,
            event=number,
            after=tuple(self._frontier),
            step=step,
        )
        self.events.append(event)
        if not entry.is_async:
            self._frontier = [number]
        elif entry.op in TRANSFERS and len(self.numbers) not in self._seen_waits:
            self._batch.append(number)
        self.numbers.append(number)

    def _wait(self, wait: Wait) -> None:
        overruled = self._seen_waits if wait.is_inferred else ()
        entries = [e for e in wait.entries if e not in self._finished and e not in overruled]
        numbers = [self.numbers[entry] for entry in entries]
        if not wait.is_over:
            if set(numbers) - set(self._frontier):
                self._compute_until(wait.time_ns)
            return
        for number in numbers:
            event = self.events[number]
            self.events[number] = event._replace(
                end_ns=wait.time_ns,
                duration_ns=wait.time_ns - (event.start_ns or 0),
                peer=event.peer if wait.sender is None else wait.sender,
            )
            self._busy_since_ns = wait.time_ns
        self._frontier += [number for number in numbers if number not in self._frontier]
        self._finished.update(entries)

    def _compute_until(self, time_ns: int) -> None:
        since_ns = self._busy_since_ns
        if since_ns is not None and time_ns - since_ns < _LEAST_COMPUTE_NS:
            return
        self._busy_since_ns = time_ns
        if since_ns is not None:
            event = Event(
                op=COMPUTE,
                path=self._path,
                phase=self._phase,
                duration_ns=time_ns - since_ns,
                state="done",
                start_ns=since_ns,
                end_ns=time_ns,
                event=len(self.events),
                after=tuple(self._frontier),
                step=self._step,
            )
            self.events.append(event)
            self._frontier = [event.event]
