"""Outliers, and the error that INT8 and FP8 would add, from the first round of a call."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from opscope.api.inspections.stored import Emulation
from opscope.api.inspections.subject import Subject
from opscope.errors import InputError
from opscope.int8.building import build
from opscope.int8.survey import survey
from opscope.ops.arguments import output_tensors
from opscope.ops.observer import Observer
from opscope.ops.op import Args, Kwargs, Op
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.ops.unit import Unit
from opscope.precision.casts import release_spare_memory, round_trip
from opscope.precision.control.linears import Layer, find_layers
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


def emulate(
    subject: Subject, notice: Callable[[str], None], tick: Callable[[float], None]
) -> Emulation:
    roots = Roots(subject.model)
    layers = find_layers(roots.units())
    convs = {op.module for op in survey(subject.model).ops.values() if op.kind == "conv"}
    try:
        gauge = _Gauge(roots, layers, convs, notice)
        exact = gauge.output_of(subject)
        found = gauge.findings()
        for count, format in enumerate(get_args(Format), 1):
            tick(count / 3)
            if found.errors[format] and exact is not None:
                rounded = _Rounder(roots, layers, convs, notice, format).output_of(subject)
                if rounded is not None and rounded.shape == exact.shape:
                    error = _relative(*_squares(rounded, exact))
                    found.output_errors.update(_finite({format: error}))
    finally:
        release_spare_memory()
    _explain_gaps(found, gauge.ran, layers, notice)
    return found


class _RoundOver(BaseException):
    """Ends a generation at its first token."""


class _Pass(Steering):
    """Makes every product with a weight in our sight. It is the subscriber of its own tracker."""

    def __init__(
        self,
        roots: Roots,
        layers: Iterable[Layer],
        convs: set[nn.Module],
        notice: Callable[[str], None],
    ) -> None:
        plans: dict[Unit, dict[Layer, LayerPlan]] = defaultdict(dict)
        for layer in layers:
            if layer.kind is not None:
                plans[layer.unit][layer] = decide([], _FP8)
        super().__init__(dict(plans), Moment(0, 0, 0, None, None), lambda *_: None, notice)
        self._roots, self._convs = roots, convs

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


class _Gauge(_Pass):
    """Changes nothing, so each op's error is its own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.ran: set[Unit] = set()
        self._ratios: dict[str, float] = {}
        self._linears: dict[str, dict[str, None]] = defaultdict(dict)
        self._calls: Counter[tuple[Layer, str]] = Counter()
        self._squares: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)

    def findings(self) -> Emulation:
        errors: dict[str, dict[str, float]] = {format: {} for format in get_args(Format)}
        for (format, path), pairs in self._squares.items():
            errors[format] |= _finite({path: _relative(*map(sum, zip(*pairs, strict=True)))})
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


class _Rounder(_Pass):
    """Runs the whole model in one format."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments[:-1])
        self._format: Format = arguments[-1]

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
    is_masked = exact <= torch.finfo(exact.dtype).min / 2
    rounded, exact = (tensor.float().masked_fill(is_masked, 0) for tensor in (rounded, exact))
    return float((rounded - exact).norm()) ** 2, float(exact.norm()) ** 2


def _relative(error: float, size: float) -> float:
    return math.sqrt(error / size) if size else 0.0


def _finite(errors: dict[str, float]) -> dict[str, float]:
    return {name: error for name, error in errors.items() if math.isfinite(error)}


def _explain_gaps(
    found: Emulation, ran: set[Unit], layers: list[Layer], notice: Callable[[str], None]
) -> None:
    left_out = [layer for layer in layers if layer.kind is None and layer.unit in ran]
    if found.errors["int8"].keys() - found.linears.keys():
        notice("convolutions have no FP8 error, as FP8 recipes cover linear layers only")
    for layer in [x for x in left_out if x.unit.path not in found.errors["int8"]][:1]:
        notice(f'"{layer.path}" and its like have no INT8 or FP8 error, as {layer.obstacle}')
    if found.linears.keys() - found.errors["int8"].keys():
        notice("a layer whose values are not finite has no INT8 or FP8 error")
    elif not found.errors["int8"] and not left_out:
        notice("there are no INT8 or FP8 errors: no float linear layer or convolution ran")
