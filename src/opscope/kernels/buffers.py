"""The native statistics on raw bytes, for readers that must not import torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.kernels import _native
from opscope.kernels.isa import chosen_isa

# The code of each `Dtype` in native/block.h, and its item size.
NATIVE_DTYPES = {
    "float32": (0, 4),
    "bfloat16": (1, 2),
    "float16": (2, 2),
    "float64": (3, 8),
    "int64": (4, 8),
    "int32": (5, 4),
    "int16": (6, 2),
    "int8": (7, 1),
    "uint8": (8, 1),
    "bool": (8, 1),
}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def _e4m3fn(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    exponent, mantissa = (np.arange(128) >> 3), np.arange(128) & 7
    positive = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    values = np.concatenate([positive, -positive]).astype(np.float32)
    values.view(np.uint32)[[127, 255]] = 0x7FF00000, 0xFFF00000  # torch's NaNs, for the checksum
    return values[codes]


def _e8m0fnu(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)[codes]


WIDENED: dict[str, Callable[[NDArray[np.uint8]], NDArray[Any]]] = {
    "uint16": lambda data: data.view(np.uint16).astype(np.float32),
    "uint32": lambda data: data.view(np.uint32).astype(np.float64),
    "uint64": lambda data: data.view(np.uint64).astype(np.float64),
    "float8_e5m2": lambda data: (data.astype(np.uint16) << 8).view(np.float16),
    "float8_e4m3fn": _e4m3fn,
    "float8_e8m0fnu": _e8m0fnu,
}


def summarise_bytes(data: NDArray[np.uint8], dtype: str) -> bytes:
    """Return the SUMMARY record of row-major values, whose dtype has torch's name."""
    values = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if dtype in WIDENED:
        values = WIDENED[dtype](values)
        dtype = values.dtype.name
    code, item_size = NATIVE_DTYPES[_COMPLEX_PARTS.get(dtype, dtype)]
    count, rest = divmod(values.nbytes, item_size)
    if rest:
        raise ValueError(f"{values.nbytes} bytes are not a whole number of {dtype} values")
    if values.ctypes.data % item_size:
        values = values.copy()
    _start()
    return _native.summarise(values.ctypes.data, code, (count,), (1,), 1, None)


@functools.cache
def _start() -> None:
    isa = chosen_isa()
    # There is no torch to fall back on here; the plainest loops stand in for it.
    _native.use_isa(_native.isas()[-1] if isa == "torch" else isa)
