"""ATB's dtypes, by their code in a .bin file, their name in statistic.csv and torch's name."""

from typing import NamedTuple


class Dtype(NamedTuple):
    code: int
    atb_name: str
    name: str
    item_size: int | None  # None where values are packed, or the dtype is unknown


_DTYPES = (
    Dtype(0, "float", "float32", 4),
    Dtype(1, "float16", "float16", 2),
    Dtype(2, "int8", "int8", 1),
    Dtype(3, "int32", "int32", 4),
    Dtype(4, "uint8", "uint8", 1),
    Dtype(6, "int16", "int16", 2),
    Dtype(7, "uint16", "uint16", 2),
    Dtype(8, "uint32", "uint32", 4),
    Dtype(9, "int64", "int64", 8),
    Dtype(10, "uint64", "uint64", 8),
    Dtype(11, "double", "float64", 8),
    Dtype(12, "bool", "bool", 1),
    Dtype(16, "complex64", "complex64", 8),
    Dtype(17, "complex128", "complex128", 16),
    Dtype(27, "bf16", "bfloat16", 2),
    Dtype(29, "int4", "int4", None),
    Dtype(33, "complex32", "complex32", 4),
    Dtype(35, "float8_e5m2", "float8_e5m2", 1),
    Dtype(36, "float8_e4m3fn", "float8_e4m3fn", 1),
    Dtype(37, "float8_e8m0", "float8_e8m0fnu", 1),
    Dtype(40, "float4_e2m1", "float4_e2m1", None),
)
UNDEFINED = Dtype(-1, "undefined", "undefined", None)

BY_CODE = {dtype.code: dtype for dtype in _DTYPES}
BY_ATB_NAME = {dtype.atb_name: dtype for dtype in _DTYPES}
BY_NAME = {dtype.name: dtype for dtype in _DTYPES}
