"""Each op's largest magnitude, over the last rounds and a thinning sample of the earlier ones."""

from collections import deque
from typing import Any

import pyarrow as pa

from opscope.ops.identity import OpId
from opscope.store.schema import SCHEMAS

_RECENT, _EARLIER = 16, 16
# A program may run kernels for ever without calling its model again.
_MAX_OPS = 100_000

# By path, kernel, phase and call: the peaks of the inputs and of the outputs.
_Peaks = dict[tuple[str, str | None, str, int], tuple[float | None, float]]


class History:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, _Peaks]] = deque()
        self._earlier: list[tuple[int, _Peaks]] = []
        self._stride = 1

    def add(self, round: int, op: OpId, input_peak: float | None, output_peak: float) -> None:
        if not self._recent or round > self._recent[-1][0]:
            self._begin(round)
        peaks = self._recent[-1][1]
        if len(peaks) < _MAX_OPS:
            peaks[op.path, op.kernel, op.phase, op.call] = input_peak, output_peak

    def to_batch(self, rank: int) -> pa.RecordBatch:
        rows: list[tuple[Any, ...]] = [
            (path, kernel, phase, round, call, rank, *pair)
            for round, peaks in (*self._earlier, *self._recent)
            for (path, kernel, phase, call), pair in peaks.items()
        ]
        schema = SCHEMAS["peaks"]
        columns = [pa.array([row[n] for row in rows], f.type) for n, f in enumerate(schema)]
        return pa.record_batch(columns, schema)

    def _begin(self, round: int) -> None:
        self._recent.append((round, {}))
        if len(self._recent) > _RECENT:
            self._earlier.append(self._recent.popleft())
            self._stride *= 2 if len(self._earlier) > _EARLIER else 1
            self._earlier = [entry for entry in self._earlier if entry[0] % self._stride == 0]
