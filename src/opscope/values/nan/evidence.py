"""Writes an alarm into the run: the op's rows, its tensors, and the answer."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from opscope.kernels.peaks import NAN, NEG_INF, POS_INF
from opscope.ops.identity import Namer, OpId
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.store.schema import SCHEMAS
from opscope.store.writer import RunWriter
from opscope.values.listing import STATISTICS
from opscope.values.nan.events import Event, Operand
from opscope.values.nan.judge import AlarmError
from opscope.values.nan.origin import Origin
from opscope.values.reading import TensorReader, unread
from opscope.values.rows import Rows, op_numbers
from opscope.values.scalars import ScalarEncoder
from opscope.values.settings import Settings

_VALUES = {POS_INF: "+Inf", NEG_INF: "-Inf"}
_SETTINGS = Settings(task="tensor", depth="kernel", backward=True).to_json()
_SHOWN = ("role", "index", "argument", "dtype", "shape", "note", *STATISTICS)


def save_origin(
    recording: Recording, alarm: AlarmError, save_history: Callable[[], None]
) -> Origin:
    """Close the run, and return the answer even if none of it could be written."""
    origin = _describe(alarm, current_launch().rank)
    try:
        writer = recording.writer()
        origin = _describe(alarm, writer.rank)
        try:
            save_history()
            origin = replace(origin, tensors=_save_op(recording, writer, alarm.event, origin))
        finally:  # Last, since the other ranks take it as the sign to stop.
            origin.write(recording.folder)
    except Exception as fault:
        recording.notice(f"{origin.value} in {origin.name}; not all of it could be saved: {fault}")
    recording.close()
    return origin


def _describe(alarm: AlarmError, rank: int) -> Origin:
    event = alarm.event
    op = event.op._replace(rank=rank)
    return Origin(
        name=_name(op),
        **op._asdict(),
        value="NaN" if event.flags & NAN else _VALUES.get(event.flags, "Inf"),
        cause=alarm.cause,
        tensor=alarm.tensor,
        source=event.source,
        forward_kernel=event.forward_kernel,
        torch_source=event.torch_source,
        arguments=json.loads(ScalarEncoder().of_arguments(event.scalars)),
        came_from=_mention(alarm.came_from, rank),
        surfaced_in=_mention(alarm.surfaced_in, rank),
        moment=list(event.moment),
        tensors=[],
    )


def _name(op: OpId) -> str:
    return Namer([op]).name(op)


def _mention(event: Event | None, rank: int) -> dict[str, Any] | None:
    if event is None:
        return None
    return {"name": _name(event.op._replace(rank=rank)), "source": event.source}


def _save_op(
    recording: Recording, writer: RunWriter, event: Event, origin: Origin
) -> list[dict[str, Any]]:
    rows, reader, number = Rows(), TensorReader(writer.payloads), next(op_numbers)
    op, arguments = event.op, json.dumps(origin.arguments)
    rows.ops += (number, None, op.path, op.kernel, op.phase, op.call)
    rows.ops += (event.type_name, None, op.round, arguments, event.source)

    operands = [("input", o) for o in event.inputs] + [("output", o) for o in event.outputs]
    room = writer.budget.left_bytes - (64 << 10)
    for role, operand in operands:
        if note := _why_unsaved(operand):
            reading = unread(operand.values, note)
        else:
            fits = operand.values.nbytes <= room
            room -= operand.values.nbytes * fits
            reading = reader.read(operand.values, store=fits)
            if not fits:
                recording.notice(f"{role} {operand.index} is not stored: it exceeds the size cap")
        rows.tensors += (number, role, operand.index, operand.key or None, *reading)
    reader.settle()

    batches = rows.to_batches(op.round, writer.rank, reader.has_deferred)
    round = {"root": "", "round": op.round, "rank": writer.rank, "first_op": number}
    round |= {"stage": "prefill", "time": datetime.now(UTC), "settings": _SETTINGS}
    recording.commit(batches | {"rounds": pa.RecordBatch.from_pylist([round], SCHEMAS["rounds"])})
    shown = batches["tensors"].select(_SHOWN).to_pylist()
    owners = (operand.owner and " ".join(operand.owner) for _, operand in operands)
    return [row | {"owner": owner} for row, owner in zip(shown, owners, strict=True)]


def _why_unsaved(operand: Operand) -> str | None:
    if operand.is_lost:
        return "overwritten"
    return None if operand.is_read else "not read by the kernel"
