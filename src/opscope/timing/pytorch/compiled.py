"""Times a compiled module whole, and so each graph of its backward pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opscope.ops.op import Op
from opscope.timing.pytorch.devices import OnDevice, accelerator_among
from opscope.timing.pytorch.signatures import describe
from opscope.torch_private.autograd import Node, next_node_number, node_number
from opscope.torch_private.compiler import never_compile

if TYPE_CHECKING:
    from opscope.timing.pytorch.profiler import Profiler


class Whole:
    """It is being timed from when it is made."""

    def __init__(self, profiler: "Profiler", op: Op, inputs: Sequence[Tensor]) -> None:
        self._profiler, self._op = profiler, op
        self._inputs, self._first_node = describe(inputs), next_node_number()
        self.thread = threading.get_ident()
        device = accelerator_among([op.round.device_of(op.unit), *inputs])
        self._on_device = OnDevice(op, device) if device else None
        profiler.refresh_hooks()  # The compiler's last library may be new.
        if self._on_device:
            profiler.device_memory.ignore(inputs)
            self._on_device.begin()
        self._started = profiler.tape.start()

    def stop(self, find_outputs: Callable[[], Sequence[Tensor]]) -> None:
        started, self._started = self._started, None
        if started is None:
            return
        profiler, op = self._profiler, self._op
        outputs: list[Tensor] = []

        def finish() -> int:
            outputs.extend(find_outputs())
            if self._on_device:
                self._on_device.finish(profiler.device_memory, outputs)
            return profiler.signatures.of_whole(op.unit.type_name, self._inputs, outputs)

        profiler.tape.stop(started, self._on_device or op, finish)
        if op.phase != "backward":
            for node in _compiled_nodes(outputs, self._first_node):
                _time_node(profiler, Op(op.round, op.unit, "backward", 0, op.execution, None), node)


def _compiled_nodes(outputs: Sequence[Tensor], first_number: int) -> Iterator[Node]:
    waiting: list[Node] = [tensor.grad_fn for tensor in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or node_number(node) < first_number:
            continue
        seen.add(node)
        waiting += (edge[0] for edge in node.next_functions)
        if node.name() == "CompiledFunctionBackward":
            yield node


def _time_node(profiler: "Profiler", op: Op, node: Node) -> None:
    def start(arriving: Sequence[Any]) -> None:
        try:
            if not profiler.recording.ended:
                profiler.running_nodes[op] = Whole(profiler, op, _present(arriving))
        except Exception as fault:
            profiler.abort(fault)

    def stop(leaving: Sequence[Any], _: object) -> None:
        try:
            if whole := profiler.running_nodes.pop(op, None):
                whole.stop(lambda: _present(leaving))
        except Exception as fault:
            profiler.abort(fault)

    never_compile(start, nor_callees=True)
    never_compile(stop, nor_callees=True)
    node.register_prehook(start)
    node.register_hook(stop)


def _present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]
