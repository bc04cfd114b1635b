"""The tracker: it knows which op is running, and tells its subscribers.

It wraps `nn.Module.__call__` and adds no hook. Hooks would switch off fused fast paths, follow a
model into its copies and pickles, and be traced by torch.compile.
"""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from opscope.ops.arguments import Contents, module_inputs, outputs
from opscope.ops.boundaries import round_being_helped, round_of_call
from opscope.ops.dispatch import Bystander, KernelMode, MakeMode
from opscope.ops.gradients import Border, Tap
from opscope.ops.identity import path_name
from opscope.ops.observer import Subscriber
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.passes import Passes
from opscope.ops.patch import Function, Patch
from opscope.ops.position import Position, Positions
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.unit import Unit
from opscope.torch_private.autograd import BACKWARD_ENTRY, running_node
from opscope.torch_private.compiler import (
    compiler_callback,
    is_capturing_graph,
    never_compile,
    run_while_compiling,
)
from opscope.torch_private.dispatcher import remove_mode
from opscope.torch_private.functions import engine_behind_entry

_COMPILED = "runs compiled, as it would without opscope, so the ops inside it are not observed"

# For native code that runs modules without calling them; see handover.py.
attached_trackers: "list[Tracker]" = []
_while_any_is_attached = contextlib.ExitStack()


class Tracker:
    def __init__(
        self, roots: Roots, subscribers: Sequence[Subscriber], make_mode: MakeMode = KernelMode
    ) -> None:
        self._make_mode = make_mode
        self._roots = roots
        self._subscribers = subscribers
        self._positions = Positions()
        self._passes = Passes(self._positions, self._notice, make_mode)
        self._patches: list[Patch] = []
        self._inner: Function = nn.Module.__call__
        self._lasting_mode: KernelMode | None = None

    def attach(self) -> None:
        self._patches = [
            Patch(nn.Module, "__call__", self._wrap_call),
            Patch(*BACKWARD_ENTRY, self._passes.wrap),
        ]
        if not attached_trackers:
            _while_any_is_attached.enter_context(engine_behind_entry())
        attached_trackers.append(self)

    def watch_outside(self, bystander: Bystander) -> None:
        """Until `detach`, also show the kernels that this thread runs outside any model."""
        self._passes.bystander, holder = bystander, self._passes.holder_of_kernel
        self._lasting_mode = self._make_mode(self._positions, self._notice, holder, bystander)
        self._positions.here.is_watched = True
        self._lasting_mode.turn_on()

    def running_op(self) -> Op | None:
        """Return the module that this thread is in, or whose gradient it is computing."""
        return self._positions.here.op or self._passes.holder_of_kernel()

    def detach(self) -> None:
        if self._lasting_mode is not None:
            remove_mode(self._lasting_mode)
        patches, self._patches = self._patches, []
        for patch in patches:
            patch.remove()
        if patches:
            attached_trackers.remove(self)
        if not attached_trackers:
            _while_any_is_attached.close()

    def position(self) -> Position:
        return self._positions.here

    def call_as(self, module: nn.Module, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Within a round, show `run(*args, **kwargs)` as a call of the module."""
        here = self._positions.here
        unit = here.round.tree.find(module) if here.round else None
        if here.round is None or unit is None:
            return run(*args, **kwargs)
        return self._call_unit(here, here.round, unit, run, args, kwargs)

    def _wrap_call(self, inner: Function) -> Function:
        self._inner, positions = inner, self._positions

        def note_compiled() -> None:
            if not any(unit.compiled for unit in self._roots.units()):
                self._notice(f"part of the program {_COMPILED}")

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                note_compiled()
                return inner(module, *args, **kwargs)
            if compiler_callback():  # Between the graphs of compiled code.
                return inner(module, *args, **kwargs)

            here = positions.here
            round = here.round
            if round is None:
                return self._call_from_outside(here, module, args, kwargs)
            unit = round.tree.units.get(id(module))
            if unit is None:
                return self._call_any(here, round, module, args, kwargs)
            if unit is here.wrapped:
                return inner(module, *args, **kwargs)
            observer, parent = round.observer, here.op
            if observer is None and here.phase == "forward":
                round.next_execution(unit)
                return inner(module, *args, **kwargs)
            if not observer or observer.modules or not parent or here.marks or unit.compiled:
                return self._call_unit(here, round, unit, partial(inner, module), args, kwargs)
            # Only the kernels are watched, and all they need is a place.
            here.op, parent.ran_submodule = Op(round, unit, here.phase, 0, 0, parent), True
            try:
                return inner(module, *args, **kwargs)
            finally:
                here.op = parent

        run_while_compiling(note_compiled)
        never_compile(note_compiled, nor_callees=True)
        never_compile(call, nor_callees=False)
        return call

    def _call_from_outside(
        self, here: Position, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        try:
            round, watch_kernels = self._enter(here, module, args, kwargs)
        except Exception as fault:
            self.detach()
            self._notice(f"recording stopped: a fault in opscope, {fault!r}. The model runs on")
            round = None
        if round is None:
            return self._inner(module, *args, **kwargs)

        result = None
        here.round = round
        mode = None
        if watch_kernels and not here.is_watched:
            mode = self._make_mode(self._positions, self._notice, None, None)
            mode.turn_on()
        try:
            result = self._call_any(here, round, module, args, kwargs)
            return result
        finally:
            if mode is not None:
                mode.turn_off()
            here.round = here.marks = None
            if here.phase == "forward" and not here.is_helper:
                self._leave(round, result)

    def _enter(
        self, here: Position, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Round | None, bool]:
        """Return the round of a call from outside, and whether to start watching its kernels."""
        if not self._patches or is_capturing_graph():
            return None, False
        if running_node() is not None:
            return self._enter_recompute(here, module)
        located = self._roots.locate(module)
        if located is None:
            return None, False
        tree, unit = located
        here.phase = "forward"
        helped = round_being_helped(here, tree, unit)
        here.is_helper = helped is not None
        if helped is not None:
            return helped, helped.observer is not None and helped.observer.kernels
        if unit is tree.root:
            tree.refresh(leaves_too=False)
        round = round_of_call(here, self._subscribers, tree, unit, args, kwargs)
        if round.observer is None:
            return round, False

        if round.forward_frame is not None:
            self._notice(
                f"{round.tree.root.type_name}.forward() was called directly, so the root's own "
                "inputs, outputs and kernels are not observed; call the model itself to see them"
            )
        # In training with gradients off too: a reentrant checkpoint may be around the root.
        if round.trail is None and (torch.is_grad_enabled() or module.training):
            round.trail = self._passes.trails.start(round)
        here.marks = round.trail.marks if round.trail else None
        return round, round.observer.kernels

    def _enter_recompute(self, here: Position, module: nn.Module) -> tuple[Round | None, bool]:
        running = self._passes.current()
        trail = running.recomputing_trail() if running else None
        if not running or not trail or trail.round.tree.find(module) is None:
            return None, False
        round, observer = trail.round, trail.round.observer
        running.touched[round] = None
        here.phase, here.marks = "recompute", running.recompute_marks()
        return round, observer is not None and observer.kernels and not running.watches_kernels

    def _leave(self, round: Round, result: Any) -> None:
        if round.has_root:
            round.close()
        try:
            if round.trail is not None:
                tensors = (tensor for _, tensor in Contents([("", result)]).tensors)
                self._passes.trails.tie_to_graph(round.trail, tensors)
        except Exception as fault:
            round.fail(fault)
        round.commit()

    def _call_any(
        self, here: Position, round: Round, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        """Call a module that may be a wrapper, new to the model, or no part of it."""
        try:
            unit = round.tree.adopt(module)
        except Exception as fault:
            round.fail(fault)
            unit = None
        if unit is None or unit is here.wrapped:
            return self._inner(module, *args, **kwargs)
        outer = here.wrapped
        here.wrapped = outer if module is unit.module() else unit
        try:
            return self._call_unit(here, round, unit, partial(self._inner, module), args, kwargs)
        finally:
            here.wrapped = outer

    def _call_unit(
        self,
        here: Position,
        round: Round,
        unit: Unit,
        run: Function,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        phase, parent, observer = here.phase, here.op, round.observer
        if phase == "forward":
            execution = round.next_execution(unit)
        else:
            execution = round.trail.executions.get(unit, 0) if round.trail else 0
        if observer is None:
            return run(*args, **kwargs)

        op = Op(round, unit, phase, round.next_call(phase, unit), execution, parent)
        border = None
        try:
            observer.enter(op, args, kwargs)
            if here.marks is not None and round.trail is not None:
                here.marks.mark(unit)
                round.trail.executions.setdefault(unit, execution)
                if observer.backward and observer.gradients and torch.is_grad_enabled():
                    border = Border(module_inputs(unit, args, kwargs).tensors)
        except Exception as fault:
            round.fail(fault)

        here.op = op
        try:
            if observer.steers:
                result = observer.steer(op, run, args, kwargs)
            else:
                result = run(*args, **kwargs)
        except BaseException as error:
            round.report_exit(op, None, error)
            raise
        finally:
            here.op = parent
            if parent is not None:
                parent.ran_submodule = True
            if here.marks is not None:
                here.marks.mark(parent.unit if parent else None)
        round.report_exit(op, result, None)

        if (unit.compiled or (unit.children and not op.ran_submodule)) and round.observer:
            self._notice_whole(unit)
        if border is not None:
            self._listen_for_gradients(op, border, result)
        return result

    def _listen_for_gradients(self, op: Op, border: Border, result: Any) -> None:
        round = op.round
        try:
            parameters = round.observer.parameters_to_follow(op.unit) if round.observer else None
            if parameters is not None and round.trail is not None:
                tap = Tap(round.trail, op.unit, op.execution, parameters, self._passes.current)
                border.connect(tap, outputs(result).tensors)
        except Exception as fault:
            round.fail(fault)

    def _notice_whole(self, unit: Unit) -> None:
        if unit.compiled:
            subject = f'"{path_name(unit.path)}"' if unit.path else "the model"
            self._notice(f"{subject} {_COMPILED}")
        # One submodule that never runs is ordinary: attention's `out_proj`, say.
        elif sum(child.callable and not child.executions for child in unit.children) > 1:
            self._notice(
                f"{unit.type_name} ran without calling its submodules (it took a fused fast path, "
                "or used their `forward` directly), and is observed as a whole"
            )

    def _notice(self, text: str) -> None:
        for subscriber in self._subscribers:
            subscriber.notice(text)
