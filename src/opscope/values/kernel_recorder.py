"""Records kernels. This is the dump's hottest code, so it spells out the common cases."""

import itertools
from typing import Any

from torch import Tensor

from opscope.kernels.strided import PLAIN_TYPES
from opscope.ops.arguments import SCALAR_TYPES, Contents, Keyed, outputs
from opscope.ops.dispatch import Kernel
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.source import caller_source
from opscope.values.blanks import Blanks
from opscope.values.ownership import all_parameters
from opscope.values.parameters import ParameterBook, ParameterViews
from opscope.values.plan import Plan
from opscope.values.reading import TensorReader, kind_of, unread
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
        self._takes, self._store = plan.takes, plan.stores_kernels
        self._rows, self._reader, self._scalars, self._book = rows, reader, scalars, book
        self._views: ParameterViews | None = None
        self._blanks = Blanks()

    def enter(self, op: Op, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        if not self._takes(op):
            return
        tensors, scalars = _split(kernel, args, kwargs)
        number = self._rows.add_op(
            op,
            kernel.overload,
            self._scalars.of_arguments(scalars) if scalars else "{}",
            None if op.phase == "backward" else caller_source(skip=1),
        )
        if self._views is None:
            parameters = all_parameters(op.round.tree.root)
            self._views = ParameterViews(self._book, self._reader, parameters)

        rows, blanks = self._rows.tensors, self._blanks
        for index, (key, tensor) in enumerate(tensors):
            blank = blanks.in_use and blanks.of_input(kernel, key, tensor)
            reading = unread(tensor, blank) if blank else self._views.read(tensor, self._store)
            rows += (number, "input", index, key, *reading)

    def exit(self, op: Op, kernel: Kernel, result: Any) -> None:
        number = self._rows.running.pop(op, None)
        if number is None:
            return
        rows, blanks = self._rows.tensors, self._blanks
        if kernel.overload in _RESHAPES and rows[-_ROW] == number:
            kind, summary, payload = rows[-3:]
            if kind.note is None and kind.view is None:
                kind = kind_of(result.dtype, result.shape, kind.device)
                rows += (number, "output", 0, None, kind, summary, payload)
                return

        # Only a view can be a parameter's; one that a kernel has written to must be read afresh.
        read = self._views.read if kernel.is_view and self._views else self._reader.read
        may_be_blank = blanks.in_use or kernel.allocates_only or kernel.is_collective
        if type(result) is Tensor and not may_be_blank:
            rows += (number, "output", 0, None, *read(result, self._store))
            return
        for index, (key, tensor) in enumerate(outputs(result).tensors):
            blank = may_be_blank and blanks.of_output(kernel, tensor)
            reading = unread(tensor, blank) if blank else read(tensor, self._store)
            rows += (number, "output", index, key or None, *reading)


def _split(kernel: Kernel, args: Args, kwargs: Kwargs) -> tuple[Keyed, Keyed]:
    tensors: Keyed = []
    scalars: Keyed = []
    named = zip(kernel.argument_names, args, strict=False)
    for pair in itertools.chain(named, kwargs.items()) if kwargs else named:
        value = pair[1]
        kind = type(value)
        if kind in PLAIN_TYPES:
            tensors.append(pair)
        # The schema allows no list that mixes numbers and tensors.
        elif kind in SCALAR_TYPES or (kind is list and value and type(value[0]) is int):
            scalars.append(pair)
        else:
            contents = Contents((pair,))
            tensors += contents.tensors
            scalars += contents.scalars
    return tensors, scalars
