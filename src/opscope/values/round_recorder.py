"""Records the selected ops of one round, and of its backward passes."""

import itertools
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from torch import Tensor

from opscope.ops.arguments import Contents, module_inputs, outputs
from opscope.ops.dispatch import Kernel
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.round import Round
from opscope.ops.selector import device_number
from opscope.ops.source import caller_source
from opscope.ops.unit import Unit
from opscope.store.schema import SCHEMAS
from opscope.torch_private import unobserved
from opscope.values.blanks import Blanks
from opscope.values.ownership import all_parameters, parameters_of
from opscope.values.parameters import ParameterViews
from opscope.values.plan import Plan
from opscope.values.reading import Memo, TensorReader, unread
from opscope.values.rows import Rows

if TYPE_CHECKING:
    from opscope.values.dump import Dump

_Tensors = Sequence[tuple[str | None, Tensor]]
_op_numbers = itertools.count()


class RoundRecorder(Observer):
    def __init__(self, dump: "Dump", plan: Plan, round: Round) -> None:
        self.kernels, self.backward = plan.watches_kernels, plan.settings.backward
        self._dump, self._plan = dump, plan
        self._number, self._root = round.number, round.tree.root
        self._writer = dump.recording.writer()
        self._book, self._scalars = dump.parameter_book(self._writer), dump.scalars
        self._reader = TensorReader(self._writer.payloads)
        self._views: ParameterViews | None = None
        self._blanks = Blanks()
        self._rows = Rows()
        self._running: dict[Op, int] = {}
        self._round_row: dict[str, Any] | None = {
            "root": self._root.path,
            "round": round.number,
            "rank": self._writer.rank,
            "first_op": next(_op_numbers),
            "stage": "prefill",
            "device": device_number(round.device_of(self._root)),
            "thread": threading.current_thread().name,
            "time": datetime.now(UTC),
            "settings": plan.settings.to_json(),
        }

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.operator is not None:
            if self._plan.takes(op):
                self._enter_kernel(op, op.operator, args, kwargs)
            return
        if op.unit is self._root and self._round_row and _continues_sequence(op.unit, args, kwargs):
            self._round_row["stage"] = "decode"
        if self._plan.takes(op):
            inputs = module_inputs(op.unit, args, kwargs)
            arguments = self._scalars.of_module(op.unit, inputs.scalars)
            number = self._add_op(op, op.unit.type_name, arguments, caller_source())
            self._add_tensors(number, "input", inputs.tensors)

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        number = self._running.pop(op, None)
        if number is None:
            return
        if error is not None:
            self._rows.errors[number] = ascii(error)[:1000]
        tensors: _Tensors = [(None, result)] if type(result) is Tensor else outputs(result).tensors
        if op.operator is not None:
            self._add_kernel_outputs(number, op.operator, tensors)
            return
        # Only now is it known which submodules run, and has a lazy module got its parameters.
        store = self._plan.stores_modules
        for index, (name, parameter) in enumerate(parameters_of(op.unit, self._plan.may_take)):
            reading = self._book.read(parameter, self._reader, store)
            self._rows.tensors += (number, "parameter", index, name, *reading)
        self._add_tensors(number, "output", tensors)

    def parameters_to_follow(self, unit: Unit) -> Sequence[tuple[str, Tensor]] | None:
        return parameters_of(unit, self._plan.may_take) if self._plan.may_take(unit) else None

    def gradient(self, op: Op, role: str, index: int, key: str, gradient: Tensor) -> None:
        if op not in self._running:
            if not self._plan.takes(op):
                return
            self._add_op(op, op.unit.type_name, "{}", None)
        reading = self._reader.read(gradient, self._plan.stores_modules)
        self._rows.tensors += (self._running[op], role, index, key or None, *reading)

    def commit(self) -> None:
        rows, self._rows = self._rows, Rows()
        self._reader.settle()
        # Parameters may be updated or moved before this round's next commit.
        self._reader.memo, self._views, self._running = Memo(), None, {}
        batches = {}
        if rows.ops:
            batches = rows.to_batches(self._number, self._writer.rank, self._reader.has_deferred)
            if self._round_row:
                batches["rounds"] = pa.RecordBatch.from_pylist([self._round_row], SCHEMAS["rounds"])
                self._round_row = None
        self._dump.commit(self._plan, self._root, batches)

    def abort(self, error: Exception) -> None:
        self._dump.recording.abort(error)

    def _add_op(self, op: Op, type_name: str, arguments: str, source: str | None) -> int:
        running, parent = self._running, op.parent
        while parent is not None and parent not in running:
            parent = parent.parent
        number = running[op] = next(_op_numbers)
        self._rows.ops += (
            number,
            None if parent is None else running[parent],
            op.unit.path,
            op.kernel,
            op.phase,
            op.call,
            type_name,
            op.id,
            op.execution,
            arguments,
            source,
        )
        return number

    def _add_tensors(self, number: int, role: str, tensors: _Tensors) -> None:
        rows, read, store = self._rows.tensors, self._reader.read, self._plan.stores_modules
        for index, (key, tensor) in enumerate(tensors):
            rows += (number, role, index, key, *read(tensor, store))

    def _enter_kernel(self, op: Op, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        named = zip(kernel.argument_names, args, strict=False)
        inputs = Contents(itertools.chain(named, kwargs.items()) if kwargs else named)
        source = None if op.phase == "backward" else caller_source()
        number = self._add_op(op, kernel.overload, self._scalars.of_kernel(inputs.scalars), source)

        if self._views is None:
            self._views = ParameterViews(self._book, self._reader, all_parameters(self._root))
        rows, read, store = self._rows.tensors, self._views.read, self._plan.stores_kernels
        any_blank = self._blanks.may_hold_any()
        for index, (key, tensor) in enumerate(inputs.tensors):
            blank = any_blank and self._blanks.of_input(kernel, key, tensor)
            reading = unread(tensor, blank) if blank else read(tensor, store)
            rows += (number, "input", index, key, *reading)

    def _add_kernel_outputs(self, number: int, kernel: Kernel, tensors: _Tensors) -> None:
        # Only a view can be a parameter's; one that a kernel has written to must be read afresh.
        read = self._views.read if kernel.is_view and self._views else self._reader.read
        rows, store = self._rows.tensors, self._plan.stores_kernels
        any_blank = kernel.allocates_only or kernel.is_collective or self._blanks.may_hold_any()
        for index, (key, tensor) in enumerate(tensors):
            blank = any_blank and self._blanks.of_output(kernel, tensor)
            reading = unread(tensor, blank) if blank else read(tensor, store)
            rows += (number, "output", index, key, *reading)


def _continues_sequence(root: Unit, args: Args, kwargs: Kwargs) -> bool:
    """Say whether the root is given a KV cache that holds tokens, and so is decoding."""
    inputs = module_inputs(root, args, kwargs)
    if inputs.caches:
        return any(_holds_tokens(cache) for _, cache in inputs.caches)
    return any(
        ("past" in key or "cache" in key) and tensor.is_floating_point() and tensor.numel()
        for key, tensor in inputs.tensors
    )


def _holds_tokens(cache: Any) -> bool:
    try:
        with unobserved():
            return bool(cache.get_seq_length() > 0)
    except (ValueError, IndexError, AttributeError):  # A recurrent model's cache has no length.
        return bool(getattr(cache, "has_previous_state", lambda: False)())
