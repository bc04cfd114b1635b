"""Hears every collective of this process, and writes each into the journal before it starts."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from opscope.comm.recording.callers import Caller, find_caller
from opscope.comm.recording.calls import (
    Call,
    Signature,
    functional_call,
    functional_op,
    signature_of,
)
from opscope.comm.recording.journal import (
    Entry,
    Group,
    JournalWriter,
    Mark,
    Moment,
    Wait,
    journal_file,
)
from opscope.comm.recording.pending import Pending
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.patch import Function, Patch
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.store.recording import Recording
from opscope.torch_private.autograd import BACKWARD_ENTRY, running_node
from opscope.torch_private.compiler import never_compile
from opscope.torch_private.distributed import (
    Interception,
    at_end_of_backward,
    collective_operators,
    functional_operators,
    is_fake_world,
    members_of,
    module_being_sharded,
    sender_of,
    wait_operator,
    work_in,
)

# Launches a call, given the function that would and its arguments.
Launcher = Callable[[Call, Function, Args], Any]


class _ModelCalls(Observer):
    """Has the tracker follow modules and backward passes, and hears when a model is called."""

    backward, gradients = True, False

    def __init__(self, mark: Callable[[Moment], None]) -> None:
        self._mark = mark

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.parent is None and op.phase == "forward" and not op.round.tree.prefix:
            self._mark("forward")


class Recorder:
    """`pretend` launches the calls of a world whose other ranks are pretended."""

    def __init__(self, recording: Recording, roots: Roots, pretend: Launcher | None = None) -> None:
        self._recording, self._roots, self._pretend = recording, roots, pretend
        self._tracker = Tracker(roots, [self])
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._journal: JournalWriter | None = None
        self._pid = os.getpid()
        self._groups: dict[tuple[int, str], tuple[int, list[int]]] = {}
        self._entries = 0
        self._pending = Pending()
        self._phase = "optimizer"
        # Launched in the running backward pass. DDP waits for its own at the end, unseen.
        self._overlapped: list[int] = []

    def attach(self) -> None:
        interception = Interception()
        self._undo.callback(interception.remove)
        for name, operator in collective_operators().items():
            if signature := signature_of(name, operator):
                interception.add(operator, functools.partial(self._launch, signature))
        for name, operator in functional_operators().items():
            if op := functional_op(name):
                interception.add(operator, functools.partial(self._fake, op), only_fake=True)
        interception.add(wait_operator(), self._wait_for_tensor)
        self._tracker.attach()
        self._undo.callback(self._tracker.detach)
        self._undo.callback(Patch(dist.Work, "wait", self._wrap_wait).remove)
        self._undo.callback(Patch(*BACKWARD_ENTRY, self._wrap_backward).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)

    def detach(self) -> None:
        self._undo.close()
        if self._journal is not None:
            self._mark("end")
            journal, self._journal = self._journal, None
            journal.close()

    # What the tracker asks of a subscriber.

    def observe(self, round: Round) -> Observer:
        return _ModelCalls(self._mark)

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        """What goes unobserved inside a module costs its collectives only a finer label."""

    # Launching.

    def _launch(self, signature: Signature, run: Function, *args: Any) -> Any:
        call = signature.read(args)
        number = self._note(call)
        result = self._pretend(call, run, args) if self._pretend else run(*args)
        if number is not None:
            self._pending.add(number, call, work_in(result))
        return result

    def _fake(self, op: str, run: Function, *args: Any) -> Any:
        self._note(functional_call(op, args))
        return run(*args)

    def _note(self, call: Call) -> int | None:
        with self._writing() as journal:
            if journal is not None and call.group.size() > 1:
                return self._enter(journal, call, find_caller())
        return None

    def _enter(self, journal: JournalWriter, call: Call, caller: Caller) -> int:
        group, ranks = self._describe(journal, call.group)
        op = self._tracker.running_op()
        in_backward = running_node() is not None
        entry = Entry(
            time_ns=journal.now_ns(),
            op=call.op,
            group=group,
            bytes=call.bytes,
            dtype=call.dtype,
            is_async=call.is_async and not caller.blocks,
            phase=op.phase if op else "backward" if in_backward else self._phase,
            path=self._path_of(op, caller),
            peer=None if call.peer is None else ranks[call.peer],
            sent=call.sent,
            received=call.received,
            purpose=caller.purpose_of(call.group),
            source=caller.source,
        )
        journal.add(entry)
        number = self._entries
        self._entries += 1
        if in_backward and entry.is_async:
            if not self._overlapped:
                at_end_of_backward(lambda: self._wait(self._overlapped, is_inferred=True))
            self._overlapped.append(number)
        return number

    def _describe(self, journal: JournalWriter, group: dist.ProcessGroup) -> tuple[int, list[int]]:
        # Not by the group itself: holding on to it would keep its threads from ending.
        key = id(group), group.group_name
        if key not in self._groups:
            ranks = members_of(group)
            journal.add(Group(group.group_name, group.group_desc, ranks))
            self._groups[key] = len(self._groups), ranks
        return self._groups[key]

    def _path_of(self, op: Op | None, caller: Caller) -> str | None:
        # FSDP fetches a layer while another runs.
        if (module := module_being_sharded(caller.frames)) is not None:
            for tree in self._roots.trees:
                if unit := tree.find(module):
                    return unit.path
        return op.unit.path if op else None

    # Waiting.

    def _wrap_wait(self, inner: Function) -> Function:
        def wait(work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
            numbers, open_group = self._pending.take_work(work)
            self._wait(numbers)
            result = inner(work, *args, **kwargs)
            sender = None if open_group is None else members_of(open_group)[sender_of(work)]
            self._wait(numbers, is_over=True, sender=sender)
            return result

        never_compile(wait, nor_callees=True)
        return wait

    def _wait_for_tensor(self, run: Function, tensor: Tensor) -> Any:
        numbers = self._pending.take_tensor(tensor)
        self._wait(numbers)
        result = run(tensor)
        self._wait(numbers, is_over=True)
        return result

    def _wait(self, numbers: list[int], **details: Any) -> None:
        if numbers:
            with self._writing() as journal:
                if journal is not None:
                    journal.add(Wait(journal.now_ns(), numbers, **details))

    # The course of a step.

    def _wrap_backward(self, inner: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if running_node() is not None or self._tracker.running_op() is not None:
                return inner(*args, **kwargs)
            self._mark("backward")
            self._overlapped = []
            result = inner(*args, **kwargs)
            self._wait(self._overlapped, is_over=True, is_inferred=True)
            self._mark("backward_end")
            return result

        never_compile(run_backward, nor_callees=False)
        return run_backward

    def _after_optimizer(self, *_: Any) -> None:
        if not is_dynamo_compiling():
            self._mark("optimizer")

    def _mark(self, moment: Moment) -> None:
        self._phase = moment if moment in ("forward", "backward") else "optimizer"
        self._pending.let_go()
        with self._writing() as journal:
            if journal is not None:
                journal.add(Mark(journal.now_ns(), moment))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[JournalWriter | None]:
        """Yield the journal, if there is one to write. A fault ends it, and not the program."""
        with self._lock:
            try:
                journal = self._open_journal()
            except Exception as fault:
                self._recording.abort(fault)
                journal = None
            try:
                yield journal
            except Exception as fault:
                self._recording.abort(fault)

    def _open_journal(self) -> JournalWriter | None:
        if self._journal is None and not self._recording.ended and dist.is_initialized():
            file = journal_file(self._recording.folder, self._recording.writer().rank)
            self._journal = JournalWriter(
                file, dist.get_rank(), dist.get_world_size(), is_fake_world()
            )
            self._pid = os.getpid()
        # A data loader's worker inherits the journal, and has nothing to add to it.
        return None if self._recording.ended or os.getpid() != self._pid else self._journal


never_compile(Recorder._mark, nor_callees=True)
