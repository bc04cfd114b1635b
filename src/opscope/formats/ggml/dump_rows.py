"""One graph's rows: which of its calls are recorded, and their tensors as they arrive."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from opscope.formats.foreign import Row, order_of_events
from opscope.formats.ggml.dump_calls import Call, Outline, Slot
from opscope.formats.statistics import with_statistics
from opscope.kernels.buffers import summarise_bytes
from opscope.ops.op import Op
from opscope.ops.selection import Selection
from opscope.store.payloads import PayloadWriter

if TYPE_CHECKING:
    from opscope.ops.round import Round


class Reading(NamedTuple):
    summary: bytes
    payload: int | None


# A tensor's number or a weight's name, and the two ways in which a slot may transform it.
Form = tuple[int | str, int, bool]
Readings = dict[Form, Reading]


class RoundRows:
    """`weights` is kept from round to round, so that each is read once."""

    def __init__(
        self, outline: Outline, number: int, selection: Selection, weights: Readings
    ) -> None:
        self._outline, self._number, self._weights = outline, number, weights
        self._ops = dict(self._selected(selection))
        self._slots = {call: list(call.slots) for call in self._ops}
        self._hand_up_parameters()
        self._readings: Readings = {}
        self._by_summary: dict[tuple[bytes, str], Reading] = {}
        # By tensor: a slot for each form in which it is still to be read.
        self.wanted: defaultdict[int, dict[Form, Slot]] = defaultdict(dict)
        for slot in (slot for slots in self._slots.values() for slot in slots):
            form = self._form(slot)
            if form not in weights and not outline.is_whole_cache(slot.tensor):
                self.wanted[slot.tensor][form] = slot

    def _selected(self, selection: Selection) -> Iterator[tuple[Call, Op]]:
        # As much of a live round as selectors and ids look at.
        tree = SimpleNamespace(root=self._outline.units[""])
        round = SimpleNamespace(number=self._number, rank=0, tree=tree, device_of=lambda _: "cpu")
        ops: dict[Call | None, Op] = {}
        loose_kernels = 0
        sees_kernels = selection.may_take_kernels(self._outline.units.values())
        for call in (call for call in self._outline.calls if sees_kernels or call.kernel is None):
            parent = ops.get(call.parent)
            op = Op(cast("Round", round), call.unit, "forward", call.number, self._number, parent)
            if call.kernel is None:
                ops[call] = op
            elif parent is not None and call.unit.id is not None:
                op.kernel, op.position = call.kernel, parent.kernels_run
                parent.kernels_run += 1
            else:
                op.kernel, op.position = call.kernel, loose_kernels
                loose_kernels += 1
            if selection.takes(op):
                yield call, op

    def _recorded_around(self, call: Call) -> Call | None:
        around = call.parent
        while around is not None and around not in self._ops:
            around = around.parent
        return around

    def _hand_up_parameters(self) -> None:
        """A module lists the parameters of those inside it that have no rows."""
        for call in self._outline.calls:
            if call.kernel is None and call not in self._ops:
                holder = self._recorded_around(call)
                for slot in call.slots:
                    if holder is not None and slot.role == "parameter":
                        inner = call.unit.path.removeprefix(holder.unit.path).lstrip(".")
                        self._slots[holder].append(slot._replace(key=f"{inner}.{slot.key}"))

    def _form(self, slot: Slot) -> Form:
        is_weight = slot.tensor in self._outline.weights
        name = self._outline.tensors[slot.tensor].name if is_weight else slot.tensor
        return name, slot.head_size, slot.is_index

    def _dtype(self, slot: Slot) -> str:
        return "int64" if slot.is_index else self._outline.tensors[slot.tensor].dtype

    def take(
        self, index: int, data: NDArray[np.uint8], payloads: PayloadWriter, stores_values: bool
    ) -> None:
        for form, slot in self.wanted.get(index, {}).items():
            values, dtype = _in_form(data, slot), self._dtype(slot)
            summary = summarise_bytes(values, dtype)
            reading = self._by_summary.get((summary, dtype))
            if reading is None:
                # Tokens are always stored: a diff needs them to align the runs.
                is_stored = stores_values or slot.is_index
                payload = payloads.add(values.data, dtype, slot.shape) if is_stored else None
                reading = self._by_summary[summary, dtype] = Reading(summary, payload)
            (self._weights if index in self._outline.weights else self._readings)[form] = reading

    def tables(self, first_op: int, reached: int) -> dict[str, list[Row]]:
        """`reached` is the number of the first node that is not known to have been computed."""
        calls = [call for call in self._ops if call.first < reached]
        numbers: dict[Call | None, int] = {call: first_op + n for n, call in enumerate(calls)}
        ops, tensors, summaries = [], list[Row](), {}
        for call in calls:
            identity = {
                "path": call.unit.path,
                "kernel": call.kernel,
                "phase": "forward",
                "round": self._number,
                "call": call.number,
                "rank": 0,
                "op": numbers[call],
            }
            ops.append(
                identity
                | {
                    "parent": numbers.get(self._recorded_around(call)),
                    "type": call.kernel,
                    "id": self._ops[call].id,
                    "execution": self._number,
                    "arguments": json.dumps(call.arguments),
                }
            )
            for row, reading in self._tensor_rows(call, reached):
                if reading is not None:
                    summaries[len(tensors)] = reading.summary
                tensors.append(identity | row)
        tensors = with_statistics(tensors, summaries)
        return {"ops": ops, "tensors": [tensors[n] for n in order_of_events(ops, tensors)]}

    def _tensor_rows(self, call: Call, reached: int) -> Iterator[tuple[Row, Reading | None]]:
        for role in ("input", "parameter", "output"):
            slots = (slot for slot in self._slots[call] if slot.role == role)
            for index, slot in enumerate(slots):
                tensor, form = self._outline.tensors[slot.tensor], self._form(slot)
                reading = self._readings.get(form) or self._weights.get(form)
                # The last layer is empty for a part of a prompt that asks for no logits.
                if not math.prod(slot.shape) or (reading is None and call.last >= reached):
                    continue
                note = f"dequantised from {tensor.type}" if tensor.is_quantised else None
                if reading is None:
                    is_cache = self._outline.is_whole_cache(slot.tensor)
                    note = "the whole KV cache" if is_cache else f"unreadable {tensor.type}"
                row = {
                    "role": role,
                    "index": index,
                    "name" if role == "parameter" else "argument": slot.key,
                    "dtype": self._dtype(slot),
                    "shape": slot.shape,
                    "device": "cpu",
                    "note": note,
                    "payload": reading and reading.payload,
                }
                yield row, reading


def _in_form(data: NDArray[np.uint8], slot: Slot) -> NDArray[Any]:
    if slot.is_index:
        return data.view(np.int32).astype(np.int64).view(np.uint8)
    if not slot.head_size:
        return data
    # ggml keeps the two channels that RoPE rotates side by side; Hugging Face, half a head apart.
    channels = slot.shape[0] if slot.role == "parameter" else math.prod(slot.shape)
    pairs = data.reshape(channels // slot.head_size, slot.head_size // 2, 2, -1)
    return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(-1)
