"""Makes the module that runs one op at one choice of precision."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from opscope.errors import InputError
from opscope.int8.attention import QuantizedAttention, projections_of
from opscope.int8.calibration import Calibration
from opscope.int8.conv import QuantizedConv, conv_flags, filter_rows
from opscope.int8.embedding import QuantizedEmbedding, table_choice
from opscope.int8.linear import QuantizedLinear, weight_rows
from opscope.int8.module import Tensors, tensors_of
from opscope.int8.ranges import Observed
from opscope.int8.survey import kind_of, refusal
from opscope.int8.weights import (
    as_spec,
    input_range,
    is_static,
    needs_calibration,
    quantize_layer,
    smoothing_of,
)
from opscope.ops.choice import Choice


def backend_of(module: nn.Module) -> str:
    return str(getattr(module, "backend", "torch"))


def has_finite_weights(module: nn.Module) -> bool:
    return all(torch.stack(p.detach().aminmax()).isfinite().all() for p in module.parameters())


def resolve(module: nn.Module, choice: Choice, calibration: Calibration | None) -> Choice:
    """Fill a static choice's range in. Attention has four, which only its tensors hold."""
    if not is_static(choice) or calibration is None or "" not in calibration.inputs:
        return choice
    seen = calibration.inputs[""]
    rows, _ = _float_layer(module, calibration)
    bounds = input_range(choice, seen, smoothing_of(rows, choice, seen))
    return dataclasses.replace(choice, activation_range=bounds)


def build(module: Any, choice: Choice, calibration: Calibration | None = None) -> nn.Module:
    """A convolution comes with the chain that its calibration names already folded in."""
    if choice.precision == "fp32":
        return module  # type: ignore[no-any-return]
    if reason := refusal(module, choice):
        raise InputError(f"{reason}; choose other settings for it")
    if not has_finite_weights(module):
        raise InputError("its weights hold NaN or Inf; leave it in fp32")
    calibration = calibration or Calibration()
    if needs_calibration(choice) and not calibration.inputs and kind_of(module) != "embedding":
        raise InputError(
            "static scales and smoothing need calibration data that reaches the op; "
            "give some, or use dynamic scales"
        )
    choice = resolve(module, choice, calibration)
    return assemble(module, choice, _quantized(module, choice, calibration))


def _quantized(module: Any, choice: Choice, calibration: Calibration) -> dict[str, Tensor]:
    kind, inputs = kind_of(module), calibration.inputs
    if kind == "embedding":
        return quantize_layer(module.weight.detach(), None, table_choice(choice), None)
    if kind == "attention":
        return {
            f"{name}.{key}": tensor
            for name, layer in projections_of(module).items()
            for key, tensor in quantize_layer(
                layer.weight, layer.bias, choice, inputs.get(name)
            ).items()
        }
    rows, bias = _float_layer(module, calibration)
    tensors = quantize_layer(rows, bias, choice, inputs.get(""))
    if kind == "conv":
        if inputs:
            rounded = as_spec(tensors, choice, (rows.shape[0], rows.shape[1]), has_bias=True)
            tensors["bias"] += _mean_output(
                rows - rounded.float_weights(), module.groups, inputs[""]
            )
        relu = calibration.chain is not None and calibration.chain.relu
        tensors |= conv_flags(relu, calibration.channels_last)
    return tensors


def _mean_output(rows: Tensor, groups: int, seen: Observed) -> Tensor:
    """After a ReLU, inputs are far from zero on average, so rounded filters shift every output."""
    means = seen.mean.view(groups, 1, -1)
    by_channel = rows.reshape(groups, len(rows) // groups, -1, means.shape[2]).sum(2)
    return torch.sum(by_channel * means, 2).flatten()


def _float_layer(module: Any, calibration: Calibration) -> tuple[Tensor, Tensor | None]:
    bias = None if module.bias is None else module.bias.detach()
    if kind_of(module) == "linear":
        return weight_rows(module), bias
    rows = filter_rows(module)
    bias = rows.new_zeros(len(rows)) if bias is None else bias
    if (chain := calibration.chain) is None:
        return rows, bias
    return rows * chain.scale.float()[:, None], bias * chain.scale + chain.shift


def assemble(module: Any, choice: Choice, tensors: Tensors) -> nn.Module:
    """Build from saved tensors, taking only shapes from `module`. Damage raises ValueError."""
    match kind_of(module):
        case "linear":
            return QuantizedLinear(module, choice, tensors)
        case "conv":
            return QuantizedConv(module, choice, tensors)
        case "embedding":
            return QuantizedEmbedding(module, choice, tensors)
        case "attention":
            layers = {
                name: QuantizedLinear(layer, choice, tensors_of(tensors, f"{name}."))
                for name, layer in projections_of(module).items()
            }
            return QuantizedAttention(module, choice, layers)
