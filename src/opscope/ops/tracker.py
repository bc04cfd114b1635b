"""The tracker: it knows which op is running, and tells its subscribers.

It wraps `nn.Module.__call__` and adds no hook. Hooks would switch off fused fast paths, follow a
model into its copies and pickles, and be traced by torch.compile.
"""

import inspect
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opscope.ops.arguments import Contents, module_inputs, outputs
from opscope.ops.backward import BackwardPass, Marks, Trails
from opscope.ops.dispatch import KernelMode, report_exit
from opscope.ops.fanout import Fanout
from opscope.ops.gradients import Border, Tap
from opscope.ops.identity import Phase, path_name
from opscope.ops.op import Args, Kwargs, Op, Round, Subscriber
from opscope.ops.patch import Function, Patch
from opscope.ops.roots import Roots
from opscope.ops.source import caller_frames
from opscope.ops.tree import Tree
from opscope.ops.unit import Unit
from opscope.store.launch import current_launch
from opscope.torch_private import (
    BACKWARD_ENTRY,
    compiler_callback,
    is_capturing_graph,
    never_compile,
    pop_mode,
    push_mode,
    run_while_compiling,
    running_node,
)

_COMPILED = "runs compiled, as it would without opscope, so the ops inside it are not observed"


class _Thread:
    """Where one thread is."""

    __slots__ = ("marks", "op", "phase", "round", "waiting", "wrapped")

    def __init__(self) -> None:
        self.round: Round | None = None
        self.phase: Phase = "forward"
        self.op: Op | None = None
        self.marks: Marks | None = None
        # A wrapper's call stands for the call of the module inside it.
        self.wrapped: Unit | None = None
        # Rounds that a submodule has begun and the root has yet to finish.
        self.waiting: dict[Tree, Round] = {}


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


class Tracker:
    def __init__(self, roots: Roots, subscribers: Sequence[Subscriber]) -> None:
        self._roots = roots
        self._subscribers = subscribers
        self._local = _Local()
        self._trails = Trails()
        self._passes: dict[int, BackwardPass] = {}
        self._patches: list[Patch] = []

    def attach(self) -> None:
        self._patches = [
            Patch(nn.Module, "__call__", self._wrap_call),
            Patch(*BACKWARD_ENTRY, self._wrap_backward),
        ]

    def detach(self) -> None:
        patches, self._patches = self._patches, []
        for patch in patches:
            patch.remove()

    # Modules

    def _wrap_call(self, inner: Function) -> Function:
        local = self._local

        def note_compiled() -> None:
            self._notice(f"part of the model {_COMPILED}")

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                note_compiled()
                return inner(module, *args, **kwargs)
            if compiler_callback():  # Between the graphs of compiled code.
                return inner(module, *args, **kwargs)

            thread = local.thread
            round = thread.round
            if round is None:
                return self._call_from_outside(thread, inner, module, args, kwargs)
            unit = round.tree.units.get(id(module))
            if unit is None:
                return self._call_stranger(thread, round, inner, module, args, kwargs)
            if unit is thread.wrapped:
                return inner(module, *args, **kwargs)
            if round.observer is None and thread.phase == "forward":
                round.next_execution(unit)
                return inner(module, *args, **kwargs)
            return self._call_unit(thread, round, unit, inner, module, args, kwargs)

        run_while_compiling(note_compiled)
        never_compile(note_compiled, nor_callees=True)
        never_compile(call, nor_callees=False)
        return call

    def _call_stranger(
        self,
        thread: _Thread,
        round: Round,
        inner: Function,
        module: Any,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Call a wrapper, a module that is new to the model, or one that is no part of it."""
        try:
            unit = round.tree.adopt(module)
        except Exception as fault:
            round.fail(fault)
            unit = None
        if unit is None or unit is thread.wrapped:
            return inner(module, *args, **kwargs)
        outer = thread.wrapped
        thread.wrapped = unit if module is not unit.module() else outer
        try:
            return self._call_unit(thread, round, unit, inner, module, args, kwargs)
        finally:
            thread.wrapped = outer

    def _call_unit(
        self,
        thread: _Thread,
        round: Round,
        unit: Unit,
        inner: Function,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        phase, trail, observer = thread.phase, round.trail, round.observer
        if phase == "forward":
            execution = round.next_execution(unit)
        else:
            execution = trail.executions.get(unit, 0) if trail else 0
        if observer is None:
            return inner(module, *args, **kwargs)

        op = Op(round, unit, phase, round.next_call(phase, unit), execution, thread.op)
        border = None
        try:
            observer.enter(op, args, kwargs)
            if thread.marks is not None:
                border = self._enter_graph(thread.marks, op, args, kwargs)
        except Exception as fault:
            round.fail(fault)

        thread.op = op
        try:
            result = inner(module, *args, **kwargs)
        except BaseException as error:
            report_exit(op, None, error)
            raise
        finally:
            thread.op = op.parent
            if thread.marks is not None:
                thread.marks.mark(op.parent.unit if op.parent else None)
        report_exit(op, result, None)
        if border is not None or (unit.children and not execution):
            self._after_call(op, border, result)
        return result

    def _enter_graph(self, marks: Marks, op: Op, args: Args, kwargs: Kwargs) -> Border | None:
        trail, observer = op.round.trail, op.round.observer
        if trail is None or observer is None:
            return None
        marks.mark(op.unit)
        trail.executions.setdefault(op.unit, op.execution)
        if observer.backward and torch.is_grad_enabled():
            return Border(module_inputs(op.unit, args, kwargs).tensors)
        return None

    def _after_call(self, op: Op, border: Border | None, result: Any) -> None:
        round, unit = op.round, op.unit
        try:
            if len(unit.children) > 1 and not any(u.executions for u in list(unit.walk())[1:]):
                self._notice_whole(unit)
            if border is not None and round.observer is not None and round.trail is not None:
                parameters = round.observer.parameters_to_follow(unit)
                if parameters is not None:
                    tap = Tap(round.trail, unit, op.execution, parameters, self._current_pass)
                    border.connect(tap, outputs(result).tensors)
        except Exception as fault:
            round.fail(fault)

    # Rounds

    def _call_from_outside(
        self, thread: _Thread, inner: Function, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        try:
            entered = self._enter_round(thread, module, args, kwargs)
        except Exception as fault:
            self.detach()
            self._notice(f"stopped observing after a fault in opscope: {fault!r}")
            entered = None
        if entered is None:
            return inner(module, *args, **kwargs)

        round, watch_kernels = entered
        result = None
        thread.round = round
        if watch_kernels:
            push_mode(KernelMode(lambda: thread.op))
        try:
            result = self._call_stranger(thread, round, inner, module, args, kwargs)
            return result
        finally:
            if watch_kernels:
                pop_mode()
            thread.round = thread.marks = None
            if thread.phase == "forward":
                self._leave_round(round, result)

    def _enter_round(
        self, thread: _Thread, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Round, bool] | None:
        """Return the round of a call from outside, and whether to start watching its kernels."""
        if not self._patches or is_capturing_graph():
            return None
        if running_node() is not None:
            return self._enter_recompute(thread, module)
        located = self._roots.locate(module)
        if located is None:
            return None
        tree, unit = located
        round = self._forward_round(thread, tree, unit, args, kwargs)
        thread.phase = "forward"
        if round.observer is None:
            return round, False

        if unit.compiled:
            self._notice_whole(unit)
        # With gradients off too, if a reentrant checkpoint around the root may have done that.
        if round.trail is None and (torch.is_grad_enabled() or module.training):
            round.trail = self._trails.start(round)
        thread.marks = round.trail.marks if round.trail else None
        return round, round.observer.kernels

    def _forward_round(
        self, thread: _Thread, tree: Tree, unit: Unit, args: Args, kwargs: Kwargs
    ) -> Round:
        round = thread.waiting.pop(tree, None)
        frame = None if unit is tree.root else _forward_frame(tree.root)
        if round is not None and (
            round.forward_frame not in (None, frame)
            # If the root is never called, a round has no end; new settings must make one.
            or (unit in round.entered_by and any(s.wants_new_round() for s in self._subscribers))
        ):
            round.close()
            round = None
        if round is None:
            round = self._start_round(tree, args, kwargs)

        if unit is tree.root:
            round.has_root = True
            return round
        round.entered_by.add(unit)
        round.forward_frame = frame
        thread.waiting[tree] = round
        if frame is not None and round.observer is not None:
            self._notice(
                f"{tree.root.type_name}.forward() was called directly, so the root's own inputs, "
                "outputs and kernels are not observed; call the model itself to see them"
            )
        return round

    def _start_round(self, tree: Tree, args: Args, kwargs: Kwargs) -> Round:
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        device = next((str(tensor.device) for tensor in tensors), "cpu")
        round = Round(tree, current_launch().rank, device)
        observers = [o for s in self._subscribers if (o := s.observe(round)) is not None]
        round.observer = Fanout(observers) if len(observers) > 1 else next(iter(observers), None)
        return round

    def _leave_round(self, round: Round, result: Any) -> None:
        if round.has_root:
            round.close()
        try:
            if round.trail is not None:
                tensors = Contents([("", result)]).tensors
                self._trails.tie_to_graph(round.trail, (tensor for _, tensor in tensors))
        except Exception as fault:
            round.fail(fault)
        _commit(round)

    # Backward

    def _enter_recompute(self, thread: _Thread, module: nn.Module) -> tuple[Round, bool] | None:
        running = self._current_pass()
        trail = running.recomputing_trail() if running else None
        if not running or not trail or trail.round.tree.find(module) is None:
            return None
        round = trail.round
        running.touched[round] = None
        thread.phase, thread.marks = "recompute", running.recompute_marks()
        return round, bool(
            round.observer and round.observer.kernels
        ) and not running.watches_kernels

    def _current_pass(self) -> BackwardPass | None:
        # An accelerator's nodes run on autograd's threads, not on the caller's.
        passes = self._passes
        return passes.get(threading.get_ident()) or next(reversed(list(passes.values())), None)

    def _wrap_backward(self, inner: Function) -> Function:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if not self._patches or self._local.thread.round is not None or is_capturing_graph():
                return inner(*args, **kwargs)
            if running_node() is None:
                return self._run_pass(inner, args, kwargs)
            running = self._current_pass()
            if running is None:
                return inner(*args, **kwargs)
            running.enter_nested()
            try:
                return inner(*args, **kwargs)
            finally:
                running.nested.pop()

        never_compile(run_backward, nor_callees=True)
        return run_backward

    def _run_pass(self, inner: Function, args: Args, kwargs: Kwargs) -> Any:
        _tensors, _gradients, _keep_graph, builds_graph, *_ = args
        running = BackwardPass(self._trails.nearest_first(), builds_graph)
        self._passes[threading.get_ident()] = running
        if running.watches_kernels:
            push_mode(KernelMode(lambda: self._local.thread.op or running.holder_of_kernel()))
        try:
            return inner(*args, **kwargs)
        finally:
            if running.watches_kernels:
                pop_mode()
            running.finish()
            del self._passes[threading.get_ident()]
            for round in running.touched:
                _commit(round)
            # A training step is over, even if only submodules were called in it.
            waiting = self._local.thread.waiting
            while waiting:
                waiting.popitem()[1].close()

    # Notices

    def _notice_whole(self, unit: Unit) -> None:
        if unit.compiled:
            self._notice(f'"{path_name(unit.path)}" {_COMPILED}')
        else:
            self._notice(
                f"{unit.type_name} ran without calling its submodules, as a fused fast path does, "
                "and is observed as a whole"
            )

    def _notice(self, text: str) -> None:
        for subscriber in self._subscribers:
            subscriber.notice(text)


def _commit(round: Round) -> None:
    try:
        if round.observer is not None:
            round.observer.commit()
    except Exception as fault:
        round.fail(fault)


def _forward_frame(root: Unit) -> Any:
    """Return the frame of the root's `forward`, if that was called without `__call__`."""
    forward = inspect.unwrap(type(root.module()).forward) if root.module() is not None else None
    code = getattr(forward, "__code__", None)
    return next((frame for frame in caller_frames() if frame.f_code is code), None)
