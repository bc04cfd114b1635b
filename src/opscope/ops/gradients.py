"""The gradients that reach and leave one call of a module.

Module backward hooks would insert nodes, which breaks in-place ops and changes the order of sums.
A hook on an input tensor would see the gradient from all its users, the residual path included.
So we listen on the graph's own edges, where they cross the border of the call.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor, dtype, is_autocast_enabled

from opscope.ops.arguments import Keyed
from opscope.ops.backward import BackwardPass
from opscope.ops.op import Op
from opscope.ops.trails import Trail
from opscope.ops.unit import Unit
from opscope.torch_private.autograd import Node, next_node_number, node_number
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.memory import base_of, version_of

# A node and which of its results; for a leaf, which has no node yet, the tensor's id.
_Edge = tuple[Node, int] | int
_Gradients = Sequence[Tensor | None]


@dataclass(frozen=True, eq=False)
class Slot:
    """An input or an output of the forward call."""

    index: int
    key: str
    # Set where the gradient comes in the shape of the tensor that this one is a view of.
    view: tuple[Sequence[int], Sequence[int]] | None = None
    # Set where it comes before autocast's cast, and so has not this dtype yet.
    leaf_dtype: dtype | None = None

    def shaped(self, gradient: Tensor) -> Tensor:
        if self.view is None:
            return gradient
        with unobserved():
            if hasattr(gradient, "placements"):  # A DTensor has no `as_strided`.
                return gradient.reshape(self.view[0])
            return gradient.contiguous().as_strided(*self.view)


def _edge_to(node: Node, number: int) -> _Edge:
    return id(node.variable) if hasattr(node, "variable") else (node, number)


def _edges_of(index: int, key: str, tensor: Tensor) -> Iterator[tuple[_Edge, Slot]]:
    """Yield the tensor's edge, then its base's: writing to a view in place bypasses the first."""
    if tensor.grad_fn is None:
        yield id(tensor), Slot(index, key)
        return
    yield (tensor.grad_fn, tensor.output_nr), Slot(index, key)
    base = base_of(tensor)
    if (
        base is not None
        and base.grad_fn
        and base.numel() == tensor.numel()
        and base.is_contiguous()
    ):
        yield (base.grad_fn, base.output_nr), Slot(index, key, (tensor.shape, tensor.stride()))


def _autocast_from(node: Node, inputs: dict[_Edge, list[Slot]]) -> list[Slot]:
    """Autocast casts a leaf once for all the calls that use it, so that node is no one's own."""
    if node.name() != "ToCopyBackward0":
        return []
    leaf = getattr(node.next_functions[0][0], "variable", None)
    if leaf is None or leaf.is_meta or not is_autocast_enabled(leaf.device.type):
        return []
    return [replace(slot, leaf_dtype=leaf.dtype) for slot in inputs.get(id(leaf), ())]


class EdgeListener(Protocol):
    def listen_for_arrival(
        self, node: Node, number: int, slot: Slot, same_inputs: Sequence[Slot]
    ) -> None: ...

    def listen_for_departure(self, node: Node, position: int, slots: Sequence[Slot]) -> None: ...


class Border:
    """The edges of a call's inputs, noted before the call can overwrite them."""

    def __init__(self, inputs: Keyed) -> None:
        self._inputs = [
            (tensor, version_of(tensor), list(_edges_of(index, key, tensor)))
            for index, (key, tensor) in enumerate(inputs)
            if tensor.requires_grad
        ]
        self._first_node = next_node_number()

    def connect(self, tap: EdgeListener, outputs: Keyed) -> None:
        inputs: dict[_Edge, list[Slot]] = {}
        for tensor, version, edges in self._inputs:
            for edge, slot in edges if version_of(tensor) != version else edges[:1]:
                inputs.setdefault(edge, []).append(slot)

        inside: list[Node] = []
        for index, (key, tensor) in enumerate(outputs):
            for edge, slot in _edges_of(index, key, tensor) if tensor.requires_grad else ():
                if isinstance(edge, int):
                    continue
                node, number = edge
                if self._is_inside(node):
                    tap.listen_for_arrival(node, number, slot, ())
                    inside.append(node)
                elif slot.view is None and edge in inputs:  # It returned its input.
                    tap.listen_for_arrival(node, number, slot, inputs[edge])

        seen = set(inside)
        for node in (unvisited := list(seen)):
            for position, (target, number) in enumerate(node.next_functions):
                if target is None:
                    continue
                edge = _edge_to(target, number)
                if edge in inputs:
                    tap.listen_for_departure(node, position, inputs[edge])
                elif target not in seen and (slots := _autocast_from(target, inputs)):
                    tap.listen_for_departure(node, position, slots)
                elif target not in seen and self._is_inside(target):
                    seen.add(target)
                    unvisited.append(target)

    def _is_inside(self, node: Node) -> bool:
        return self._first_node <= node_number(node) < next_node_number()


class Tap:
    """Reports one call's gradients. It holds no node, so it dies with the graph."""

    def __init__(
        self,
        trail: Trail,
        unit: Unit,
        execution: int,
        parameters: Sequence[tuple[str, Tensor]],
        current_pass: Callable[[], BackwardPass | None],
    ) -> None:
        self._trail, self._unit, self._execution = trail, unit, execution
        self._parameters = parameters
        self._current_pass = current_pass
        self._edge_counts: dict[int, int] = {}
        # For the pass that is running:
        self._op: Op | None = None
        self._arrived: set[int] = set()
        self._leaving: dict[int, tuple[str, list[Tensor | None]]] = {}

    def listen_for_arrival(
        self, node: Node, number: int, slot: Slot, same_inputs: Sequence[Slot]
    ) -> None:
        self._expect(same_inputs)

        def arrive(gradients: _Gradients) -> None:
            if (gradient := gradients[number]) is not None and slot.index not in self._arrived:
                self._arrived.add(slot.index)
                self._report("input", slot.index, slot.key, slot.shaped(gradient))
            self._leave(same_inputs, gradient)

        node.register_prehook(partial(self._guarded, arrive))

    def listen_for_departure(self, node: Node, position: int, slots: Sequence[Slot]) -> None:
        self._expect(slots)
        node.register_hook(partial(self._guarded, lambda out, _: self._leave(slots, out[position])))

    def _expect(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self._edge_counts[slot.index] = self._edge_counts.get(slot.index, 0) + 1

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        round, running = self._trail.round, self._current_pass()
        if round.observer is None or running is None:
            return
        try:
            if self._op is None:
                self._begin(running)
            action(*arguments)
        except Exception as fault:
            round.fail(fault)

    def _begin(self, running: BackwardPass) -> None:
        round = self._trail.round
        call = round.next_call("backward", self._unit)
        self._op = Op(round, self._unit, "backward", call, self._execution, None)
        running.touched[round] = None
        running.when_done.append(self._end)

        for index, (name, parameter) in enumerate(self._parameters):
            key = id(parameter), self._unit
            if parameter.requires_grad and key not in running.parameter_hooks:
                report = partial(self._report, "parameter_grad", index, name)
                hook = parameter.register_hook(partial(self._guarded, report))
                running.parameter_hooks[key] = hook

    def _leave(self, slots: Sequence[Slot], gradient: Tensor | None) -> None:
        for slot in slots:
            _, parts = self._leaving.setdefault(slot.index, (slot.key, []))
            part = None if gradient is None else slot.shaped(gradient)
            if part is not None and slot.leaf_dtype is not None:
                with unobserved():
                    part = part.to(slot.leaf_dtype)
            parts.append(part)
            if len(parts) == self._edge_counts[slot.index]:
                self._report_sum(slot.index)

    def _report_sum(self, index: int) -> None:
        key, parts = self._leaving.pop(index)
        if defined := [part for part in parts if part is not None]:
            with unobserved():
                total = sum(defined[1:], defined[0])
            self._report("output", index, key, total)

    def _report(self, role: str, index: int, key: str, gradient: Tensor | None) -> None:
        observer = self._trail.round.observer
        if observer is not None and self._op is not None and gradient is not None:
            observer.gradient(self._op, role, index, key, gradient)

    def _end(self) -> None:
        # An edge from an output that nobody used never fires.
        for index in list(self._leaving):
            self._guarded(self._report_sum, index)
        self._op = None
        self._arrived.clear()
        self._leaving.clear()
