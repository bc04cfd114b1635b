"""What a call of one of c10d's operators sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from opscope.ops.arguments import tensors_in
from opscope.store.events import COLLECTIVES
from opscope.torch_private.dispatcher import Operator, schema_of
from opscope.torch_private.distributed import group_in, sent_elements

# The start of an operator's name, its collective, and which argument is the full buffer.
_FAMILIES = (
    ("allreduce", "all_reduce", 0),
    ("allgather", "all_gather", 0),
    ("reduce_scatter", "reduce_scatter", 1),
    ("alltoall", "all_to_all", 1),
    ("broadcast", "broadcast", 0),
    ("reduce", "reduce", 0),
    ("gather", "gather", 1),
    ("scatter", "scatter", 0),
    ("send", "send", 0),
    ("recv", "recv", 0),
    ("barrier", "barrier", 0),
    ("monitored_barrier", "barrier", 0),
)


@dataclass(frozen=True)
class Call:
    op: str
    group: dist.ProcessGroup
    bytes: int
    dtype: str
    # Within the group.
    peer: int | None
    is_async: bool
    outputs: list[Tensor]
    # How many values the operator returns: nothing, a handle, or its outputs and a handle.
    results: int
    sent: list[int] | None
    received: list[int] | None


class Signature:
    """Reads the arguments of one operator."""

    def __init__(self, operator: Operator, op: str, buffer_index: int) -> None:
        schema: Any = schema_of(operator)
        self._op, self._buffer_index = op, buffer_index
        self._names = [argument.name for argument in schema.arguments]
        self._results = len(schema.returns)

    def read(self, args: Sequence[Any]) -> Call:
        named = dict(zip(self._names, args, strict=False))  # Trailing defaults are left out.
        group = group_in(named["process_group"])
        buffer = [] if self._op == "barrier" else tensors_in(args[self._buffer_index])
        # Only the root holds these two's full buffer.
        copies = group.size() if self._op in ("gather", "scatter") else 1
        sent = received = None
        if self._op == "all_to_all":
            sent = _shares(args[1], named.get("input_split_sizes"), group.size())
            received = _shares(args[0], named.get("output_split_sizes"), group.size())
            if len({*sent, *received}) == 1:
                sent = received = None
        return Call(
            op=self._op,
            group=group,
            bytes=sum(map(_size_of, buffer)) * copies,
            dtype=_dtype_of(buffer),
            peer=next((named[name] for name in ("dst", "src", "root_rank") if name in named), None),
            is_async=self._results > 0 and named.get("async_op", True),
            outputs=tensors_in(args[0]),
            results=self._results,
            sent=sent,
            received=received,
        )


def signature_of(name: str, operator: Operator) -> Signature | None:
    """Return None for an operator that sends nothing."""
    for start, op, buffer_index in _FAMILIES:
        if name.lstrip("_").startswith(start):
            return Signature(operator, op, buffer_index)
    return None


def functional_op(name: str) -> str | None:
    return next((op for op in COLLECTIVES if name.startswith(op)), None)


def functional_call(op: str, args: Sequence[Any]) -> Call:
    """Describe a functional collective, whose input comes first and whose group comes last."""
    inputs, group = tensors_in(args[0]), group_in(args[-1])
    return Call(
        op=op,
        group=group,
        bytes=sum(map(_size_of, inputs)) * (group.size() if op == "all_gather" else 1),
        dtype=_dtype_of(inputs),
        peer=args[1] if op == "broadcast" else None,
        is_async=False,
        outputs=[],
        results=0,
        sent=None,
        received=None,
    )


def _dtype_of(buffer: list[Tensor]) -> str:
    return str(buffer[0].dtype).removeprefix("torch.") if buffer else "uint8"


def _size_of(tensor: Tensor) -> int:
    return sent_elements(tensor) * tensor.element_size()


def _shares(buffer: Tensor | list[Tensor], rows: list[int] | None, members: int) -> list[int]:
    if isinstance(buffer, list):
        return list(map(_size_of, buffer))
    rows = rows or [1] * members
    return [_size_of(buffer) * count // (sum(rows) or 1) for count in rows]
