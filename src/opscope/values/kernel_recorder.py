"""Records kernels. This is the dump's hottest code, so it spells out the common cases."""

from typing import Any

from torch import Tensor

from opscope.kernels.strided import append_rows, memory_of, split_arguments
from opscope.ops.arguments import SCALAR_TYPES, Contents, Keyed, output_tensors
from opscope.ops.dispatch import Kernel
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.source import caller_source
from opscope.values.blanks import Blanks
from opscope.values.ownership import all_parameters
from opscope.values.parameter_views import ParameterViews
from opscope.values.parameters import ParameterBook
from opscope.values.plan import Plan
from opscope.values.reading import Tape, TensorReader, kind_of, unread
from opscope.values.rows import TENSOR_FIELDS, Rows
from opscope.values.scalars import ScalarEncoder

# A third of all kernels. Each returns its input's values in their order, so one reading will do.
_RESHAPES = frozenset(
    f"aten.{name}.default" for name in ("view", "_unsafe_view", "unsqueeze", "detach", "alias")
)
_ROW = len(TENSOR_FIELDS)


class KernelRecorder:
    """Serves one commit of a round."""

    def __init__(
        self,
        plan: Plan,
        rows: Rows,
        reader: TensorReader,
        scalars: ScalarEncoder,
        book: ParameterBook,
    ) -> None:
        self._takes = plan.takes
        self._rows, self._reader, self._scalars, self._book = rows, reader, scalars, book
        self._tape = reader.tape(rows.tensors, plan.stores_kernels)
        self._tape_with_parameters: Tape | None = None
        self._blanks = Blanks()

    def enter(self, op: Op, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        is_taken = self._takes(op)
        if not is_taken and not self._blanks.in_use:
            return
        names = kernel.argument_names
        if kwargs:
            names, args = (*names[: len(args)], *kwargs), (*args, *kwargs.values())
        tensors, scalars = split_arguments(names, args, SCALAR_TYPES) or _split(names, args)
        blanks = self._blanks.in_use and [self._blanks.of_input(kernel, *pair) for pair in tensors]
        if not is_taken:
            return
        number = self._rows.add_op(
            op,
            kernel.overload,
            self._scalars.of_arguments(scalars) if scalars else "{}",
            None if op.phase == "backward" else caller_source(skip=1),
        )
        tape = self._tape_with_parameters or self._find_parameters(op)
        if blanks:
            _append_unless_blank(tape, number, "input", tensors, blanks)
        else:
            append_rows(tape, number, "input", tensors)

    def exit(self, op: Op, kernel: Kernel, result: Any) -> None:
        number = self._rows.running.pop(op, None)
        if number is None:
            if kernel.allocates_only and isinstance(result, Tensor):
                self._blanks.of_output(kernel, result)  # A selected kernel may yet be shown it.
            return
        rows = self._rows.tensors
        if kernel.overload in _RESHAPES and rows[-_ROW] == number:
            kind, summary, payload = rows[-3:]
            if kind.note is None and kind.view is None:
                kind = kind_of(kind.torch_dtype, result.shape, kind.device)
                rows += (number, "output", 0, None, kind, summary, payload)
                return

        # Only a view can be a parameter's; one that a kernel has written to must be read afresh.
        tape = (self._tape_with_parameters if kernel.is_view else None) or self._tape
        tensors = output_tensors(result)
        if self._blanks.in_use or kernel.allocates_only or kernel.is_collective:
            blanks = [self._blanks.of_output(kernel, tensor) for _, tensor in tensors]
            _append_unless_blank(tape, number, "output", tensors, blanks)
        else:
            append_rows(tape, number, "output", tensors)

    def _find_parameters(self, op: Op) -> Tape:
        views = ParameterViews(self._book, self._reader, all_parameters(op.round.tree.root))
        self._tape_with_parameters = views.divert(self._tape)
        return self._tape_with_parameters


def _split(names: tuple[str, ...], args: Args) -> tuple[Keyed, Keyed]:
    contents = Contents(zip(names, args, strict=False))
    return contents.tensors, contents.scalars


def _append_unless_blank(
    tape: Tape, number: int, role: str, tensors: Keyed, blanks: list[str | None]
) -> None:
    for index, ((key, tensor), blank) in enumerate(zip(tensors, blanks, strict=True)):
        reading = unread(tensor, blank) if blank else tape.read_slowly(tensor, memory_of(tensor))
        tape.rows.extend((number, role, index, key, *reading))
