"""Shows a product's six tensors to the logs. The gradients are heard on the graph's own edges."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from opscope.ops.gradients import Border, Slot
from opscope.precision.control.site import Site
from opscope.torch_private.autograd import Node

# It is given the place, the tensor's name and its values.
Watch = Callable[[Site, str, Tensor], None]


class Listener:
    """Made just before a product, and shown its output. It adds no node to the graph."""

    def __init__(
        self,
        watch: Watch,
        site: Site,
        activation: Tensor | None,
        weight: Tensor | None,
        is_transposed: bool = False,
    ) -> None:
        self._site, self._ears = site, _Ears(watch, site, is_transposed)
        self._operands = {"activation": activation, "weight": weight}
        self._border = None
        if torch.is_grad_enabled() and site.plan.watchers.keys() & {"gradient", "dgrad", "wgrad"}:
            inputs = (("dgrad", activation), ("wgrad", weight))
            self._border = Border([(name, tensor) for name, tensor in inputs if tensor is not None])

    def show(self, output: Tensor) -> None:
        if self._border is not None and output.requires_grad:
            self._border.connect(self._ears, [("gradient", output)])
        if not self._site.is_recomputed:
            for name, tensor in (*self._operands.items(), ("output", output)):
                self._ears.tell(name, tensor)


class _Ears:
    """What the graph's hooks hold on to, so it must hold no tensor and no node."""

    def __init__(self, watch: Watch, site: Site, is_transposed: bool) -> None:
        self._watch, self._site, self._is_transposed = watch, site, is_transposed
        self._innermost: Slot | None = None

    def tell(self, name: str, tensor: Tensor | None) -> None:
        watched = self._site.plan.watchers
        # The weight tells whose wgrads belong together.
        if tensor is not None and (name in watched or (name == "weight" and "wgrad" in watched)):
            is_turned = self._is_transposed and name in ("weight", "wgrad")
            self._watch(self._site, name, tensor.detach().mT if is_turned else tensor)

    def listen_for_arrival(
        self, node: Node, number: int, slot: Slot, same_inputs: Sequence[Slot]
    ) -> None:
        # If the output is a view, its base comes second, and no write in place can bypass that.
        self._innermost = slot
        node.register_prehook(partial(self._arrive, slot, number))

    def listen_for_departure(self, node: Node, position: int, slots: Sequence[Slot]) -> None:
        node.register_hook(lambda gradients, _: self._hear(slots[0], gradients[position]))

    def _arrive(self, slot: Slot, number: int, gradients: Sequence[Tensor | None]) -> None:
        if slot is self._innermost:
            self._hear(slot, gradients[number])

    def _hear(self, slot: Slot, gradient: Tensor | None) -> None:
        self.tell(slot.key, None if gradient is None else slot.shaped(gradient))
