"""Passes over the first round of a call that round its GEMMs, to measure or in earnest."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from opscope.api.inspections.stored import Emulation
from opscope.api.inspections.subject import Subject
from opscope.errors import InputError
from opscope.int8.building import build
from opscope.ops.arguments import output_tensors
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.ops.unit import Unit
from opscope.precision.casts import round_trip
from opscope.precision.control.linears import Layer
from opscope.precision.control.products import Product
from opscope.precision.control.site import Moment, Site
from opscope.precision.control.steering import Steering
from opscope.precision.recipes import Recipe, casts_for
from opscope.precision.rules.deciding import LayerPlan, decide
from opscope.tuning.positions import main_tensor
from opscope.tuning.space import DEFAULT
from opscope.values.outliers import outlier_ratio

Format = Literal["int8", "fp8"]
_FP8 = Recipe("fp8_current_scaling")
_CASTS = {"int8": casts_for(DEFAULT), "fp8": (_FP8.cast("activation"), _FP8.cast("weight"))}
# A module in a loop is judged by its first calls.
_CALLS = 8
# Values at a time: logits can be as large as the model.
_SLAB = 1 << 22


class Scene(NamedTuple):
    roots: Roots
    layers: list[Layer]
    convs: set[nn.Module]
    notice: Callable[[str], None]


class _RoundOver(BaseException):
    """Ends a generation at its first token."""


class _Pass(Steering):
    """Makes every product with a weight in our sight. It is the subscriber of its own tracker."""

    def __init__(self, scene: Scene) -> None:
        plans: dict[Unit, dict[Layer, LayerPlan]] = defaultdict(dict)
        for layer in scene.layers:
            if layer.kind is not None:
                plans[layer.unit][layer] = decide([], _FP8)
        super().__init__(dict(plans), Moment(0, 0, 0, None, None), lambda *_: None, scene.notice)
        self._roots, self._convs = scene.roots, scene.convs

    def output_of(self, subject: Subject) -> Tensor | None:
        tracker = Tracker(self._roots, [self])
        tracker.attach()
        try:
            return main_tensor(subject.run())
        except _RoundOver as over:
            return main_tensor(over.args[0])
        finally:
            tracker.detach()

    def steer(self, op: Op, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        result = self.after(op, super().steer(op, call, args, kwargs), (*args, *kwargs.values()))
        if op.unit.parent is None and op.parent is None:
            raise _RoundOver(result)
        return result

    def after(self, op: Op, result: Any, inputs: Args) -> Any:
        raise NotImplementedError

    def observe(self, round: Round) -> Observer | None:
        return self

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        """The recording of values has said it already."""

    def conv_in_int8(self, op: Op, inputs: Args) -> Tensor | None:
        """No recipe covers a convolution, so it is run by the engine that `tune` uses."""
        if (module := op.unit.module()) in self._convs:
            with contextlib.suppress(InputError):  # Its weights hold NaN.
                output: Tensor = build(module, DEFAULT).forward(*inputs)
                return output
        return None


class Gauge(_Pass):
    """Changes nothing, so each op's error is its own."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.ran: set[Unit] = set()
        self._ratios: dict[str, float] = {}
        self._linears: dict[str, dict[str, None]] = defaultdict(dict)
        self._calls: Counter[tuple[Layer, str]] = Counter()
        self._squares: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)

    def findings(self) -> Emulation:
        errors: dict[str, dict[str, float]] = {format: {} for format in get_args(Format)}
        for (format, path), pairs in self._squares.items():
            if (error := _relative(pairs)) is not None:
                errors[format][path] = error
        linears = {path: list(names) for path, names in self._linears.items()}
        return Emulation(self._ratios, errors, {}, linears)

    def multiply(self, site: Site, product: Product, call: Callable[[], Tensor]) -> Tensor:
        if product.offsets is not None:
            return super().multiply(site, product, call)  # It comes back expert by expert.
        exact, path = call(), site.layer.unit.path
        self._calls[site.layer, site.part] += 1
        if self._calls[site.layer, site.part] <= _CALLS and exact.numel():
            self._linears[path][site.layer.path] = None
            self._note(path, product.activation)
            for format in get_args(Format):
                self._squares[format, path].append(_squares(_rounded(product, format), exact))
        return exact

    def after(self, op: Op, result: Any, inputs: Args) -> Any:
        self.ran.add(op.unit)
        if op.call < _CALLS:
            if (rounded := self.conv_in_int8(op, inputs)) is not None:
                self._note(op.unit.path, inputs[0])
                self._squares["int8", op.unit.path].append(_squares(rounded, result))
            for _, tensor in output_tensors(result)[:1]:
                self._note(op.unit.path, tensor)
        return result

    def _note(self, path: str, tensor: Tensor) -> None:
        if (ratio := outlier_ratio(tensor)) is not None:
            self._ratios[path] = max(ratio, self._ratios.get(path, 0))


class Rounder(_Pass):
    """Runs the whole model in one format."""

    def __init__(self, scene: Scene, format: Format) -> None:
        super().__init__(scene)
        self._format = format

    def error_of(self, subject: Subject, exact: Tensor) -> float | None:
        rounded = self.output_of(subject)
        if rounded is None or rounded.shape != exact.shape:
            return None
        return _relative([_squares(rounded, exact)])

    def multiply(self, site: Site, product: Product, call: Callable[[], Tensor]) -> Tensor:
        if product.offsets is not None:
            return super().multiply(site, product, call)
        return _rounded(product, self._format)

    def after(self, op: Op, result: Any, inputs: Args) -> Any:
        rounded = self.conv_in_int8(op, inputs) if self._format == "int8" else None
        return result if rounded is None else rounded.to(result.dtype)


def _rounded(product: Product, format: Format) -> Tensor:
    activation, weight = product.activation, product.weight
    operands = (
        activation.reshape(-1, activation.shape[-1]),
        weight.T if product.is_transposed else weight,
    )
    rows, columns = (
        round_trip(matrix, cast).values
        for matrix, cast in zip(operands, _CASTS[format], strict=True)
        if cast is not None
    )
    device = activation.device.type
    is_cast = torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False):
        output = rows @ columns.T
    if product.bias is not None:
        output += product.bias
    dtype = torch.get_autocast_dtype(device) if is_cast else activation.dtype
    return output.to(dtype).reshape(*activation.shape[:-1], len(columns))


def _squares(rounded: Tensor, exact: Tensor) -> tuple[float, float]:
    """Sum those of the error and of the values. Masked logits are -inf in both."""
    error = size = 0.0
    for slabs in zip(rounded.flatten().split(_SLAB), exact.flatten().split(_SLAB), strict=True):
        is_masked = slabs[1] <= torch.finfo(exact.dtype).min / 2
        ours, theirs = (slab.float().masked_fill(is_masked, 0) for slab in slabs)
        error, size = error + float((ours - theirs).norm()) ** 2, size + float(theirs.norm()) ** 2
    return error, size


def _relative(squares: Iterable[tuple[float, float]]) -> float | None:
    error, size = map(sum, zip(*squares, strict=True))
    return None if not math.isfinite(error + size) else math.sqrt(error / size) if size else 0.0
