"""Records the selected ops of one round, and of its backward passes."""

import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from torch import Tensor

from opscope.kernels.strided import append_rows, split_arguments
from opscope.ops.arguments import SCALAR_TYPES, module_inputs, output_tensors
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.round import Round
from opscope.ops.selector import device_number
from opscope.ops.source import caller_source
from opscope.ops.stages import continues_sequence
from opscope.ops.unit import Unit
from opscope.store.schema import SCHEMAS
from opscope.torch_private.autograd import is_end_of_recomputation
from opscope.values.kernel_recorder import KernelRecorder
from opscope.values.ownership import parameters_of
from opscope.values.plan import Plan
from opscope.values.reading import Memo, TensorReader
from opscope.values.rows import Rows, op_numbers

if TYPE_CHECKING:
    from opscope.values.dump import Dump


class RoundRecorder(Observer):
    def __init__(self, dump: "Dump", plan: Plan, round: Round) -> None:
        self.kernels, self.backward = plan.watches_kernels, plan.settings.backward
        self._dump, self._plan = dump, plan
        self._number, self._root = round.number, round.tree.root
        self._writer = dump.recording.writer()
        self._book, self._scalars = dump.parameter_book(self._writer), dump.scalars
        self._reader = TensorReader(self._writer.payloads)
        self._start_commit()
        self._round_row: dict[str, Any] | None = {
            "root": self._root.path,
            "round": round.number,
            "rank": self._writer.rank,
            "first_op": next(op_numbers),
            "stage": "prefill",
            "device": device_number(round.device_of(self._root)),
            "thread": threading.current_thread().name,
            "time": datetime.now(UTC),
            "settings": plan.settings_json,
        }

    def enter(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.unit is self._root and self._round_row and continues_sequence(op.unit, args, kwargs):
            self._round_row["stage"] = "decode"
        if not self._plan.takes(op):
            return
        split = None if kwargs else split_arguments(op.unit.argument_names, args, SCALAR_TYPES)
        if split is None:
            inputs = module_inputs(op.unit, args, kwargs)
            split = inputs.tensors, inputs.scalars
        arguments = self._scalars.of_module(op.unit, split[1])
        number = self._rows.add_op(op, op.unit.type_name, arguments, caller_source(skip=2))
        append_rows(self._tape, number, "input", split[0])

    def exit(self, op: Op, result: Any, error: BaseException | None) -> None:
        number = self._rows.running.pop(op, None)
        if number is None:
            return
        if error is not None and not is_end_of_recomputation(error):
            self._rows.errors[number] = ascii(error)[:1000]
        if op.kernel is not None:
            return
        # Only now is it known which submodules run, and has a lazy module got its parameters.
        store = self._plan.stores_parameters
        for index, (name, parameter) in enumerate(parameters_of(op.unit, self._plan.may_take)):
            reading = self._book.sight(parameter, self._reader, store).reading
            self._rows.tensors += (number, "parameter", index, name, *reading)
        append_rows(self._tape, number, "output", output_tensors(result))

    def parameters_to_follow(self, unit: Unit) -> Sequence[tuple[str, Tensor]] | None:
        return parameters_of(unit, self._plan.may_take) if self._plan.may_take(unit) else None

    def gradient(self, op: Op, role: str, index: int, key: str, gradient: Tensor) -> None:
        if op not in self._rows.running:
            if not self._plan.takes(op):
                return
            self._rows.add_op(op, op.unit.type_name, "{}", None)
        reading = self._reader.read(gradient, self._plan.stores_modules)
        self._rows.tensors += (self._rows.running[op], role, index, key or None, *reading)

    def commit(self) -> None:
        rows = self._rows
        self._reader.settle()
        self._start_commit()
        batches = {}
        if rows.ops:
            batches = rows.to_batches(self._number, self._writer.rank, self._reader.has_deferred)
            if self._round_row:
                batches["rounds"] = pa.RecordBatch.from_pylist([self._round_row], SCHEMAS["rounds"])
                self._round_row = None
        self._dump.commit(self._plan, self._root, batches)

    def abort(self, error: Exception) -> None:
        self._dump.recording.abort(error)

    def _start_commit(self) -> None:
        self._rows = Rows()
        self._reader.memo = Memo()  # Parameters may have been updated or moved since the last.
        self._tape = self._reader.tape(self._rows.tensors, self._plan.stores_modules)
        if self.kernels:
            recorder = KernelRecorder(
                self._plan, self._rows, self._reader, self._scalars, self._book
            )
            # Bound directly, since there are thousands of kernels to a round.
            self.enter_kernel = recorder.enter  # type: ignore[method-assign]
            self.exit_kernel = recorder.exit  # type: ignore[method-assign]
