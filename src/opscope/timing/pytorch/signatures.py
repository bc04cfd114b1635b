"""The columns that all calls of a kernel on the same shapes share. Each is worked out once."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from opscope.ops.arguments import tensors_in
from opscope.ops.dispatch import Kernel, kernel_of
from opscope.ops.observer import TimedKernel
from opscope.ops.op import Args, Kwargs
from opscope.store.schema import SCHEMAS
from opscope.timing.pytorch.costs import named_inputs, predict, shape_of
from opscope.torch_private.compiler import never_compile
from opscope.torch_private.dispatcher import plain_tensor_methods

_SCHEMA = pa.schema(
    SCHEMAS["spans"].field(name)
    for name in (
        *("kernel", "name", "flops", "moved_bytes"),
        *("input_shapes", "input_dtypes", "output_shapes", "output_dtypes"),
    )
)
# Shapes that keep changing, as a KV cache's do, would otherwise fill memory.
MAX_SIGNATURES = 4096

Row = tuple[Any, ...]


class Signatures:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.kernel_names: list[str | None] = []
        self._table = pa.RecordBatch.from_pylist([], _SCHEMA)
        self._kernels = np.zeros(0, np.int64)  # each row's position in `kernel_names`
        self._new: list[Row] = []
        self._first = self._next = self._stale_below = 0

    def of_kernel(self, kernel: Kernel, args: Args, kwargs: Kwargs | None, result: Any) -> int:
        with plain_tensor_methods():
            inputs = [tensor for _, tensor in named_inputs(kernel, args, kwargs or {})]
            costs = predict(kernel, args, kwargs or {}, result)
            tensors = *describe(inputs), *describe(tensors_in(result))
        return self._add((kernel.name, kernel.overload, *costs, *tensors))

    def of_whole(self, name: str, inputs: Row, outputs: Sequence[Tensor]) -> int:
        return self._add((None, name, None, None, *inputs, *describe(outputs)))

    def of_timed(self, timed: TimedKernel) -> int:
        kernel = kernel_of(timed.operator)
        tensors = [timed.input_shape], ["float32"], [timed.output_shape], ["float32"]
        return self._add((kernel.name, kernel.overload, timed.flops, timed.moved_bytes, *tensors))

    def kernels_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        self._absorb_new()
        return self._kernels[numbers - self._first]

    def rows_of(self, numbers: NDArray[np.int64]) -> pa.RecordBatch:
        self._absorb_new()
        return self._table.take(numbers - self._first)

    def trim(self, in_use: dict[bytes, int]) -> None:
        """Forget in two steps, as the tape may already hold more events that use them."""
        stale = self._stale_below - self._first
        if stale > 0:
            self._table, self._kernels = self._table.slice(stale), self._kernels[stale:]
            self._first = self._stale_below
        if len(self._kernels) > MAX_SIGNATURES:
            in_use.clear()
            self._stale_below = self._first + len(self._kernels)

    def _add(self, row: Row) -> int:
        with self.lock:
            self._new.append(row)
            self._next += 1
            return self._next - 1

    def _absorb_new(self) -> None:
        with self.lock:
            rows, self._new = self._new, []
        if not rows:
            return
        columns = list(zip(*rows, strict=True))
        self.kernel_names += set(columns[0]).difference(self.kernel_names)
        kernels = np.array([self.kernel_names.index(name) for name in columns[0]])
        table = pa.concat_batches([self._table, pa.record_batch(columns, schema=_SCHEMA)])
        self._table, self._kernels = table, np.concatenate([self._kernels, kernels])


never_compile(Signatures.of_kernel, nor_callees=True)


def describe(tensors: Sequence[Tensor]) -> Row:
    """Return their shapes and their dtypes."""
    return [shape_of(t) for t in tensors], [str(t.dtype).removeprefix("torch.") for t in tensors]
