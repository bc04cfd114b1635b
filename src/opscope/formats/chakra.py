"""Writes events as a Chakra execution trace: a header and then nodes, each after its length."""

import functools
from collections import Counter
from collections.abc import Iterable
from importlib import import_module
from typing import IO, Any

from opscope.errors import InputError
from opscope.inputs.packages import install_command
from opscope.store.events import COMPUTE, TRANSFERS, Event, group_size, ranks_in, taken_ns

_SCHEMA_VERSION = "1.0.0"
_NODE_TYPES = {COMPUTE: 4, "send": 5, "recv": 6}
_COLLECTIVE_NODE = 7
_COLLECTIVES = {
    "all_reduce": 0,
    "reduce": 1,
    "all_gather": 2,
    "gather": 3,
    "scatter": 4,
    "broadcast": 5,
    "all_to_all": 6,
    "reduce_scatter": 7,
    "barrier": 9,
}
# Just the fields that are written, as name: (number, type). A list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Attribute": {
        "name": (1, "string"),
        "int32": (7, "int32"),
        "int64": (9, "int64"),
        "uint64": (13, "uint64"),
        "bool": (27, "bool"),
        "string": (29, "string"),
    },
    "Header": {"version": (1, "string")},
    "Node": {
        "id": (1, "uint64"),
        "name": (2, "string"),
        "type": (3, "int32"),
        "data_deps": (5, ["uint64"]),
        "duration_micros": (7, "uint64"),
        "attr": (10, ["Attribute"]),
    },
}


class ChakraWriter:
    """One writes all the ranks of a workload, so that they agree on the groups' names."""

    def __init__(self) -> None:
        self._classes = _message_classes()
        self._group_names: dict[str, str] = {}

    def groups(self) -> dict[str, list[int]]:
        return {name: list(ranks_in(members)) for members, name in self._group_names.items()}

    def write(self, stream: IO[bytes], rank: int, events: Iterable[Event]) -> None:
        serialize = import_module("google.protobuf.proto").serialize_length_prefixed
        serialize(self._classes["Header"](version=_SCHEMA_VERSION), stream)
        latest: dict[str | None, int] = {}
        messages: Counter[tuple[str, int | None]] = Counter()
        for event in events:
            awaited = list(event.after)
            attributes: list[dict[str, object]] = [{"name": "is_cpu_op", "bool": False}]
            if event.op == COMPUTE:
                attributes += _given(("num_ops", "int64", event.flops))
                attributes += _given(("tensor_size", "uint64", event.moved_bytes))
            elif event.op in TRANSFERS:
                ends = (rank, event.peer) if event.op == "send" else (event.peer, rank)
                attributes += _given(
                    ("comm_size", "int64", event.bytes),
                    ("comm_src", "int32", ends[0]),
                    ("comm_dst", "int32", ends[1]),
                    ("comm_tag", "int32", messages[event.op, event.peer]),
                )
                messages[event.op, event.peer] += 1
            else:
                attributes += self._of_collective(event)
                # A group runs its collectives in order, which a graph has to spell out.
                if event.members in latest and latest[event.members] not in awaited:
                    awaited.append(latest[event.members])
                latest[event.members] = event.event
            node = self._classes["Node"](
                id=event.event,
                name=_name(event),
                type=_NODE_TYPES.get(event.op, _COLLECTIVE_NODE),
                data_deps=awaited,
                duration_micros=round((taken_ns(event) or 0) / 1000),
                attr=attributes,
            )
            serialize(node, stream)

    def _of_collective(self, event: Event) -> list[dict[str, object]]:
        if event.op not in _COLLECTIVES:
            raise InputError(f'Chakra has no collective "{event.op}"; use --format aicb')
        size_bytes, group = event.bytes or 0, None
        if event.op in ("all_gather", "gather"):  # Chakra counts a collective's input.
            size_bytes = -(-size_bytes // (group_size(event) or 1))
        if event.members is not None:  # "0" is PyTorch's default group.
            group = self._group_names.setdefault(event.members, str(len(self._group_names) + 1))
        return _given(
            ("comm_type", "int64", _COLLECTIVES[event.op]),
            ("comm_size", "int64", size_bytes),
            ("pg_name", "string", group),
        )


def _given(*attributes: tuple[str, str, object]) -> list[dict[str, object]]:
    return [{"name": name, kind: value} for name, kind, value in attributes if value is not None]


def _name(event: Event) -> str:
    what = (event.name or event.op) if event.op == COMPUTE else f"{event.op}.{event.group}"
    return f"{event.path}/{what}@{event.phase}"


@functools.cache
def _message_classes() -> dict[str, Any]:
    try:
        descriptors = import_module("google.protobuf.descriptor_pb2")
        factory = import_module("google.protobuf.message_factory")
        import_module("google.protobuf.proto")  # An old protobuf has the others alone.
    except ImportError:
        fix = install_command("protobuf")
        raise InputError(f"--format chakra needs the protobuf package; run {fix}") from None
    # Under proto2 a zero is written too, and Chakra's readers need to see that it is set.
    file = descriptors.FileDescriptorProto(name="chakra", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            is_list = isinstance(kind, list)
            item = kind[0] if isinstance(kind, list) else kind
            typed = {"type_name": item} if item in _MESSAGES else {"type": f"TYPE_{item.upper()}"}
            label = "LABEL_REPEATED" if is_list else "LABEL_OPTIONAL"
            message.field.add(name=name, number=number, label=label, **typed)
    return dict(factory.GetMessages([file]))
