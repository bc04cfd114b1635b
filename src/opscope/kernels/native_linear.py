"""The kernels of native/int8/, behind the checks that make their addresses safe."""

import dataclasses

import torch
from torch import Tensor

from opscope.kernels import _native
from opscope.kernels.conv_shape import ConvProduct, ConvShape
from opscope.kernels.linear_spec import LinearSpec
from opscope.kernels.product import LinearProduct
from opscope.kernels.strided import PLAIN_TYPES
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.memory import read_only_address

# The orders of the enums in native/int8/linear.h.
_PRECISIONS = ("int8", "weight_only", "bf16", "fp32")
_RANGINGS = ("per_token", "per_tensor", "per_group", "fixed")

KERNELS = _native.int8.kernels()
_multiply, _convolve = _native.int8.multiply, _native.int8.convolve


class Packed:
    """A spec whose weights now live in native memory alone."""

    def __init__(self, spec: LinearSpec, kernels: str) -> None:
        outputs, inputs = self._shape = spec.weights.shape
        parts = spec.weights, spec.bias, spec.scales, spec.smoothing
        with unobserved():
            kept = [None if part is None else part.contiguous() for part in parts]
            self._rest = dataclasses.replace(spec, weights=spec.weights.new_empty(0))
        self.handle = _native.int8.pack(
            KERNELS.index(kernels),
            _PRECISIONS.index(spec.precision),
            (outputs, inputs),
            tuple(0 if part is None else read_only_address(part) for part in kept),
            spec.group_size,
            spec.has_group_scales,
            spec.symmetric,
            _RANGINGS.index(spec.ranging),
            spec.input_range,
        )

    def spec(self) -> LinearSpec:
        with unobserved():
            weights = self._rest.weights.new_empty(self._shape)
        _native.int8.unpack(self.handle, weights.data_ptr())
        return dataclasses.replace(self._rest, weights=weights)


class NativeLinear(LinearProduct):
    def __init__(self, spec: LinearSpec, kernels: str) -> None:
        super().__init__(spec)
        self._packed = Packed(spec, kernels)
        self.backend, self.handle = kernels, self._packed.handle

    def spec(self) -> LinearSpec:
        return self._packed.spec()

    def compute(self, x: Tensor) -> Tensor:
        x = _plain(x).contiguous()
        out = x.new_empty(self.output_shape(x))
        rows, threads = x.numel() // self.inputs, torch.get_num_threads()
        _multiply(self.handle, read_only_address(x), out.data_ptr(), rows, self.relu, threads)
        return out


class NativeConv(ConvProduct):
    def __init__(self, spec: LinearSpec, shape: ConvShape, kernels: str) -> None:
        super().__init__(spec, shape)
        if not has_native_conv(spec, shape):
            raise ValueError("the native convolution is for INT8, with no groups of any kind")
        self._packed, self.backend = Packed(spec, kernels), kernels
        self._axes = tuple(
            zip(shape.window, shape.stride, shape.dilation, shape.before, strict=True)
        )

    def spec(self) -> LinearSpec:
        return self._packed.spec()

    def compute(self, x: Tensor) -> Tensor:
        out = self.empty_output(x)
        x = _plain(x).contiguous(memory_format=torch.channels_last)
        (images, channels, height, width), (_, _, out_height, out_width) = x.shape, out.shape
        _convolve(
            self._packed.handle,
            *(read_only_address(x), out.data_ptr(), images, channels),
            *(height, out_height, *self._axes[0]),
            *(width, out_width, *self._axes[1]),
            self.relu,
            torch.get_num_threads(),
        )
        return out


def has_native_conv(spec: LinearSpec, shape: ConvShape) -> bool:
    return spec.precision == "int8" and shape.groups == 1 and not spec.has_groups


def _plain(x: Tensor) -> Tensor:
    if type(x) in PLAIN_TYPES and not x.is_neg():
        return x
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"a quantised layer cannot read the values of a {type(x).__name__}")
    return x.clone().as_subclass(Tensor)
