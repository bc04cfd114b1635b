"""One run of a kernel: where it ran, and the tensors that it read and wrote."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from opscope.kernels.dense import densify
from opscope.kernels.peaks import Peak, fetch, peak_of
from opscope.kernels.strided import address_of
from opscope.ops.arguments import Keyed
from opscope.ops.dispatch import Kernel
from opscope.ops.identity import OpId
from opscope.torch_private.dispatcher import out_arguments, unobserved

RUNNING_STATISTICS = frozenset(("running_mean", "running_var"))
_NO_NEW_VALUES = ("_unsafe_view", "_local_scalar_dense")
# These look at nothing but the shape of their first argument.
_FILLERS = ("copy", "fill", "zero", "bernoulli", "uniform", "normal", "random", "exponential")
# Overflow is all that can go wrong in these, and bounds.py can rule that out.
_TAME = ("add", "sub", "mul", "lerp", "addcmul", "neg", "relu", "masked_fill", "clamp", "clamp_min")


class Traits(NamedTuple):
    unread: frozenset[str]  # arguments whose values have no bearing on the result
    is_tame: bool
    is_listwise: bool  # it does the same to each position of its lists
    is_skipped: bool  # it makes no values
    is_blank: bool  # its output holds whatever was in memory


@functools.cache
def traits_of(kernel: Kernel) -> Traits:
    name = kernel.name.partition(".")[2]
    stem = name.removeprefix("_foreach_").removesuffix("_")
    # `lift_fresh` is how a tensor from Python or NumPy comes in: its input is its output.
    is_factory = stem.endswith("_like") or stem.startswith("new_") or stem == "lift_fresh"
    only_shape = is_factory or (stem in _FILLERS and name.endswith("_"))
    is_blank = kernel.allocates_only or stem in ("resize", "resize_as")
    is_inplace_view = torch.Tag.inplace_view in getattr(kernel.operator, "tags", ())
    moves_nothing = kernel.is_view or is_inplace_view or name in _NO_NEW_VALUES
    return Traits(
        unread=frozenset(out_arguments(kernel.operator)) | ({"self"} if only_shape else set()),
        is_tame=stem in _TAME,
        is_listwise=name.startswith(("_foreach_", "_amp_foreach_"))
        or (name.startswith("_fused_") and "self" in kernel.writes),
        is_skipped=(moves_nothing or kernel.is_wait) and not is_blank and not is_factory,
        is_blank=is_blank,
    )


@dataclass(eq=False, slots=True)
class Operand:
    key: str  # as `self` or `tensors.3`
    index: int
    values: Tensor  # a plain tensor
    storage: UntypedStorage | None
    is_float: bool
    is_parameter: bool
    is_read: bool = True
    # The kernel, or a later one, has replaced the values, and no copy was made.
    is_lost: bool = False
    reading: Peak | Tensor | None = None
    # What it is to the model, as ("parameter", "head.weight").
    owner: tuple[str, str] | None = None

    @property
    def peak(self) -> Peak:
        if self.reading is None:
            self.reading = peak_of(self.values) if self.is_float else (0.0, 0)
        if isinstance(self.reading, Tensor):
            self.reading = fetch([self.reading])[0]
        return self.reading

    @property
    def argument(self) -> str:
        return self.key.partition(".")[0]

    @property
    def position(self) -> str:
        return self.key.partition(".")[2]


def operands_of(tensors: Keyed) -> list[Operand]:
    """Leave out the tensors that have no values."""
    operands = []
    for index, (key, tensor) in enumerate(tensors):
        values = tensor if address_of(tensor) else _plain(tensor)
        if values is not None and values.numel():
            is_float = values.is_floating_point() or values.is_complex()
            storage, is_parameter = values.untyped_storage(), isinstance(tensor, nn.Parameter)
            operands.append(Operand(key or "", index, values, storage, is_float, is_parameter))
    return operands


def _plain(tensor: Tensor) -> Tensor | None:
    # Reading a collective's placeholder would wait for it.
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return None
    with unobserved():
        try:
            return densify(tensor.coalesce().values() if tensor.is_sparse else tensor)[0]
        except (RuntimeError, TypeError):  # A layout or a subclass that torch cannot convert.
            return None


@dataclass(eq=False, slots=True)
class Event:
    op: OpId
    type_name: str
    in_model: bool
    # The user's line. For a backward kernel, that of `forward_kernel`, which it differentiates.
    source: str | None
    forward_kernel: str | None = None
    # For a kernel outside the model, the line of torch that called it.
    torch_source: str | None = None
    # The autograd node that is running, and the GradScaler whose loss it serves.
    node: int | None = None
    scaler: Any = None
    # The main model's round, and how many kernels have run in it.
    moment: tuple[int, int] = (0, 0)
    has_started: bool = True
    # It is part of a model, or of a graph that may be differentiated.
    is_training: bool = True
    is_ignored: bool = False
    kernel: Kernel | None = None  # None for a compiled module
    scalars: Keyed = field(default_factory=list)
    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    flags: int = 0  # of all the outputs

    @property
    def numbers(self) -> list[float]:
        lists = (v if isinstance(v, list | tuple) else (v,) for _, v in self.scalars)
        return [n for values in lists for n in values if isinstance(n, int | float)]

    @property
    def writes(self) -> frozenset[str]:
        """The arguments that it overwrites. A batch norm's schema does not own up to them."""
        declared = frozenset(self.kernel.writes if self.kernel else ())
        is_tracking = "batch_norm" in self.type_name and ("training", True) in self.scalars
        return declared | RUNNING_STATISTICS if is_tracking else declared

    @property
    def has_non_finite_scalar(self) -> bool:
        return not all(map(math.isfinite, self.numbers))

    def non_finite_parts(self) -> Iterator["Event"]:
        """Yield it if an output is not finite; of a foreach kernel, each such position alone."""
        bad = [output for output in self.outputs if output.peak[1]]
        is_listwise = self.kernel is not None and traits_of(self.kernel).is_listwise
        for position in dict.fromkeys(o.position if is_listwise else None for o in bad):
            inputs, outputs = (
                [o for o in operands if position is None or o.position in (position, "")]
                for operands in (self.inputs, self.outputs)
            )
            flags = functools.reduce(int.__or__, (output.peak[1] for output in outputs))
            yield replace(self, inputs=inputs, outputs=outputs, flags=flags)

    def without_values(self) -> "Event":
        return replace(self, inputs=[], outputs=[])

    def with_copies(self) -> "Event":
        """Return a record that later writes do not change, and that keeps no tensor alive."""
        inputs, outputs = (
            [replace(o, values=o.values.clone(), storage=None) for o in operands]
            for operands in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)
