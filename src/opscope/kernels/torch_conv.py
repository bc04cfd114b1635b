"""Quantised convolutions through torch: oneDNN's INT8 one, or floats that hold the same values."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from opscope.kernels.conv_shape import ConvProduct, ConvShape
from opscope.kernels.linear_spec import LinearSpec
from opscope.kernels.quantizing import Coded, dequantize_weights, quantize_inputs
from opscope.kernels.torch_linear import shared_bounds
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.quantized import OnednnConvolution


class TorchConv(ConvProduct):
    backend = "torch"

    def __init__(self, spec: LinearSpec, shape: ConvShape) -> None:
        super().__init__(spec, shape)
        self._spec = spec

    def spec(self) -> LinearSpec:
        return self._spec

    def compute(self, x: Tensor) -> Tensor:
        with unobserved():
            if not self.output_shape(x)[0]:
                return self.empty_output(x)
            return self._convolve(x).contiguous(memory_format=torch.channels_last)

    def _convolve(self, x: Tensor) -> Tensor:
        spec, shape = self._spec, self.shape
        weights = spec.weights
        if spec.scales is not None:
            weights = dequantize_weights(weights, spec.scales, spec.group_size)
        if spec.precision == "int8":
            x = _as_images(self._code(x).values(), x)
        images, filters = shape.padded(x.to(weights.dtype)), shape.as_filters(weights)
        out = functional.conv2d(
            images, filters, None, shape.stride, 0, shape.dilation, shape.groups
        ).float()
        if spec.bias is not None:
            out += spec.bias[:, None, None]
        return out.relu_() if self.relu else out

    def _code(self, x: Tensor) -> Coded:
        """Quantise each image as one row, of pixels and then channels."""
        spec, pixels = self._spec, x.permute(0, 2, 3, 1)
        if spec.smoothing is not None:
            pixels = pixels * spec.smoothing[: self.shape.channels]
        rows = pixels.flatten(1)
        return quantize_inputs(rows, symmetric=spec.symmetric, bounds=shared_bounds(rows, spec))


class OnednnConv(TorchConv):
    backend = "onednn"

    def __init__(self, spec: LinearSpec, shape: ConvShape) -> None:
        super().__init__(spec, shape)
        assert spec.scales is not None
        filters, scales = shape.as_filters(spec.weights).contiguous(), spec.scales.flatten()
        self._kernel = OnednnConvolution(
            filters, scales, spec.bias, shape.stride, shape.dilation, shape.groups, spec.relu
        )

    def _convolve(self, x: Tensor) -> Tensor:
        coded = self._code(x)
        images = _as_images(coded.codes.to(torch.uint8), x).split(1)
        scales = coded.scale.flatten().tolist()
        zero_points = coded.zero_point.expand_as(coded.scale).flatten().int().tolist()
        outputs = list(map(self._convolve_one, images, scales, zero_points))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _convolve_one(self, image: Tensor, scale: float, zero_point: int) -> Tensor:
        if math.isnan(scale):
            return torch.full(self.output_shape(image), math.nan, dtype=torch.float32)
        return self._kernel(self.shape.padded(image, zero_point), scale, zero_point)


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (*like.shape[2:], -1)).permute(0, 3, 1, 2)
