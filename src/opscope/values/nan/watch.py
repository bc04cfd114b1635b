"""Subscribes to the tracker, checks every kernel, and stops the program at the first alarm."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.kernels.strided import split_arguments
from opscope.ops.arguments import SCALAR_TYPES, Contents, Keyed, module_inputs
from opscope.ops.dispatch import Kernel
from opscope.ops.identity import OpId, Phase
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.selector import Selector
from opscope.ops.source import caller_source
from opscope.ops.tree import Tree
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.torch_private.autograd import node_number, running_node
from opscope.values.nan.checker import Checker
from opscope.values.nan.events import Event, traits_of
from opscope.values.nan.evidence import save_origin
from opscope.values.nan.history import History
from opscope.values.nan.ignoring import Ignored
from opscope.values.nan.judge import AlarmError
from opscope.values.nan.lines import ForwardLines, torch_source
from opscope.values.nan.origin import OUTSIDE, Origin, first_origin
from opscope.values.nan.owners import Owners
from opscope.values.nan.scaling import Scaling

_IDLE_ROUNDS = 16


class Halt(SystemExit):
    """Unwinds the program. It is no Exception, which a training loop may catch to skip a batch."""

    def __init__(self) -> None:
        super().__init__(1)


class Watch(Observer):
    """It is the subscriber, every round's observer, and the bystander."""

    kernels = backward = True

    def __init__(
        self,
        recording: Recording,
        roots: Roots,
        describe: Callable[[], None],
        ignore: Sequence[Selector],
    ) -> None:
        self._ignored = Ignored(ignore, roots) if ignore else None
        self.origin: Origin | None = None
        self.scaling = Scaling()
        self._recording, self._roots, self._describe_model = recording, roots, describe
        self._owners, self._lines = Owners(roots), ForwardLines()
        self._lock = threading.Lock()
        self._start_process()

    def _start_process(self) -> None:
        self._process, self._checker = os.getpid(), Checker(self._owners)
        self._running: dict[Op, Event] = {}
        self._round: int | None = None
        self._pacer: Tree | None = None
        self._kernels = self._missed_rounds = 0
        self._outside_calls: dict[tuple[Phase, str], int] = {}

    # As the subscriber

    def observe(self, round: Round) -> Observer | None:
        self._notice_fork()
        if self.origin is not None:  # Another thread found it, or the program caught the Halt.
            raise Halt
        if self._recording.ended:
            return None
        try:
            self._describe_model()
            if self._round is None:
                self._recording.writer().update_record(watched_rounds=0)
            if self._sets_the_pace(round.tree):
                self._begin_round(round.number)
        except Exception as fault:
            self.abort(fault)
            return None
        return self

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        self._recording.notice(text)

    def close(self) -> None:
        """Judge what a device still had queued, and keep the history of a run that ended clean."""
        self._notice_fork()
        if self._round is not None and not self._recording.ended:
            try:
                self._check(self._checker.settle)
            except Halt:
                return
            self._save_history()

    # As an observer

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.parent is not None and not op.unit.compiled:
            return
        inputs = module_inputs(op.unit, args, kwargs)
        if op.parent is None and op.phase == "forward":
            self._owners.note_data(inputs.tensors)
        if op.unit.compiled and not self._recording.ended:
            event = self._running[op] = self._event(_identity(op), op.unit.type_name, True)
            event.scalars = inputs.scalars
            self._checker.enter(event, [*inputs.tensors, *op.unit.module().named_parameters()])

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        event = self._running.pop(op, None)
        if error is not None:
            return
        if event is not None:
            self._check(self._checker.exit, event, result)
        if op.unit is op.round.tree.root and op.phase == "forward":
            self._check(self._checker.check_results, Contents([("", result)]).tensors, False)

    def enter_kernel(self, op: Op, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        # A compiled module shows only some of its kernels, so its call is judged as a whole.
        if self._is_worth_checking(kernel) and op.parent not in self._running:
            self._running[op] = self._enter(_identity(op), True, kernel, args, kwargs)

    def exit_kernel(self, op: Op, kernel: Kernel, result: Any) -> None:
        if (event := self._running.pop(op, None)) is not None:
            self._check(self._checker.exit, event, result)

    def abort(self, error: Exception) -> None:
        self._recording.abort(error)

    # As the bystander

    def enter_outside(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> Event | None:
        self._notice_fork()
        if not self._is_worth_checking(kernel):
            return None
        phase: Phase = "forward" if running_node() is None else "backward"
        call = self._outside_calls.get((phase, kernel.name), 0)
        self._outside_calls[phase, kernel.name] = call + 1
        op = OpId(OUTSIDE, kernel.name, phase, self._round or 0, call)
        return self._enter(op, False, kernel, args, kwargs)

    def exit_outside(self, entered: Event, result: Any) -> None:
        self._check(self._checker.exit, entered, result)

    def enter_backward(self, roots: Sequence[Any]) -> None:
        losses = [("", root) for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        self._check(self._checker.check_results, losses, True)

    def exit_backward(self) -> None:
        self._check(self._checker.check_gradients)

    def _is_worth_checking(self, kernel: Kernel) -> bool:
        if self._recording.ended:
            return False
        if (node := self._lines.unclaimed_node()) is not None:
            self._lines.note(node, (caller_source(skip=1), kernel.name))
        return not traits_of(kernel).is_skipped

    def _enter(self, op: OpId, in_model: bool, kernel: Kernel, args: Args, kwargs: Kwargs) -> Event:
        event = self._event(op, kernel.overload, in_model)
        names = (*kernel.argument_names[: len(args)], *kwargs)
        tensors, event.scalars = _split(names, (*args, *kwargs.values()))
        event.kernel = kernel
        if not in_model and event.node is None:
            event.torch_source = torch_source()
            event.is_training = torch.is_grad_enabled() and any(t.requires_grad for _, t in tensors)
        self._checker.enter(event, tensors)
        return event

    def _event(self, op: OpId, type_name: str, in_model: bool) -> Event:
        event = Event(op, type_name, in_model, None)
        if op.phase == "backward":
            node = running_node()
            event.node = node_number(node) if node is not None else -1
            event.source, event.forward_kernel = self._lines.of_node(event.node)
        event.source = event.source or caller_source(skip=1)
        event.scaler = self.scaling.scaler_of_kernel(op.phase == "backward")
        event.is_ignored = self._ignored is not None and self._ignored.covers(op)
        self._kernels += 1
        event.moment = self._round or 0, self._kernels
        event.has_started = in_model or self._round is not None
        return event

    def _sets_the_pace(self, tree: Tree) -> bool:
        """One model's rounds number the history: the first with weights, until it falls idle."""
        if tree is not self._pacer:
            if tree.prefix and next(tree.root.module().parameters(), None) is None:
                return self._pacer is None
            self._missed_rounds += 1
            if self._pacer is not None and self._missed_rounds < _IDLE_ROUNDS:
                return False
            self._pacer, self._checker.history = tree, History()
        self._missed_rounds = 0
        return True

    def _begin_round(self, number: int) -> None:
        launch = current_launch()
        found = first_origin(self._recording.folder) if launch.world_size > 1 else None
        # Until it has passed that round, this rank may find an earlier one.
        if found is not None and found.moment[0] < number:
            raise Halt
        self._round, self._kernels, self._outside_calls = number, 0, {}

    def _notice_fork(self) -> None:
        # A data loader's worker has run no model, whatever its parent has.
        if os.getpid() != self._process:
            self._start_process()

    def _check(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._recording.ended:
            return
        try:
            method(*arguments)
        except AlarmError as alarm:
            with self._lock:
                if self.origin is None:
                    self.origin = save_origin(self._recording, alarm, self._save_history)
            raise Halt from None

    def _save_history(self) -> None:
        writer = self._recording.writer()
        writer.update_record(watched_rounds=0 if self._round is None else self._round + 1)
        for problem in self._ignored.unmatched() if self._ignored else ():
            self._recording.notice(problem)
        self._recording.set_unmatched(self._roots.unmatched())
        self._recording.commit({"peaks": self._checker.history.to_batch(writer.rank)})


def _identity(op: Op) -> OpId:
    return OpId(op.unit.path, op.kernel, op.phase, op.round.number, op.call)


def _split(names: tuple[str, ...], values: Args) -> tuple[Keyed, Keyed]:
    if (split := split_arguments(names, values, SCALAR_TYPES)) is not None:
        return split
    contents = Contents(zip(names, values, strict=False))
    return contents.tensors, contents.scalars
