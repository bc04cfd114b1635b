"""A linear layer as three GEMMs, each on the operands that its plan gives it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opscope.precision.control.site import Site
from opscope.precision.rules.deciding import GemmPlan
from opscope.torch_private.dispatcher import plain_tensor_methods


def ruled_linear(site: Site, activation: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Take the place of `F.linear`."""
    device = activation.device.type
    is_cast = torch.is_autocast_enabled(device) and activation.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else activation.dtype
    # Reshaped out here, because a view that a Function returns cannot be written in place.
    rows = activation.flatten(0, -2) if activation.dim() > 1 else activation[None]
    output: Tensor = _ThreeGemms.apply(rows, weight, bias, site, dtype)  # type: ignore[no-untyped-call]
    return output if activation.dim() == 2 else output.view(*activation.shape[:-1], len(weight))


class _ThreeGemms(torch.autograd.Function):
    """Rounds the operands anew in backward: kept, they would undo FSDP's sharding."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, site: Site, dtype: torch.dtype
    ) -> Tensor:
        ctx.site, ctx.dtype = site, dtype
        ctx.save_for_backward(rows, weight)
        plan = site.plan.gemms["fprop"]
        with _as_written(rows):
            left, right = _fprop_operands(site, rows, weight)
            wide = _dtype_of(plan, dtype)
            bias = None if bias is None else bias.to(wide)
            output = torch.nn.functional.linear(left.to(wide), right.to(wide), bias)
            return site.changed("fprop", "output", output.to(dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        site, dtype, plans = ctx.site, ctx.dtype, ctx.site.plan.gemms
        rows, weight = ctx.saved_tensors
        wants_dgrad, wants_wgrad, wants_bias = ctx.needs_input_grad[:3]
        dgrad = wgrad = left = None
        with _as_written(gradient):
            if wants_dgrad:
                left = site.changed("dgrad", "gradient", gradient)
                wide = _dtype_of(plans["dgrad"], dtype)
                dgrad = left.to(wide) @ site.changed("dgrad", "weight", weight).to(wide)
                dgrad = site.changed("dgrad", "dgrad", dgrad.to(dtype))
            if wants_wgrad:
                if left is None or not site.plan.shares_gradient:
                    left = site.changed("wgrad", "gradient", gradient)
                wide = _dtype_of(plans["wgrad"], dtype)
                left, right = left.to(wide), site.changed("wgrad", "activation", rows).to(wide)
                # In the weight's own layout, as torch makes it; any other would be copied.
                wgrad = left.t() @ right if weight.is_contiguous() else (right.t() @ left).t()
                wgrad = site.changed("wgrad", "wgrad", wgrad.to(dtype))
            return dgrad, wgrad, gradient.sum(0) if wants_bias else None, None, None


def _fprop_operands(site: Site, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    choice = site.plan.gemms["fprop"].choice
    if choice and choice.precision == "int8" and choice.smoothing and len(rows):
        inputs, weights = (matrix.abs().amax(0).float() for matrix in (rows, weight))
        factors = inputs**choice.smoothing / weights ** (1 - choice.smoothing)
        factors = factors.where((inputs > 0) & (weights > 0), 1)
        rows, weight = rows / factors, weight * factors
    return site.changed("fprop", "activation", rows), site.changed("fprop", "weight", weight)


def _dtype_of(plan: GemmPlan, usual: torch.dtype) -> torch.dtype:
    return torch.promote_types(usual, torch.float32) if plan.sums_in_fp32 else usual


@contextlib.contextmanager
def _as_written(tensor: Tensor) -> Iterator[None]:
    """Keep autocast, and an outer layer's watch for products, away from ours."""
    with plain_tensor_methods(), torch.autocast(tensor.device.type, enabled=False):
        yield
