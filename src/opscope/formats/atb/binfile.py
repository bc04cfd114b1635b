"""A .bin file: lines of `key=value`, then the bytes. A stub names another file instead."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.formats.atb.dtypes import BY_CODE, UNDEFINED, Dtype

ND_FORMAT = 2
_END = b"\n$End=1\n"
_MAX_HEADER_BYTES = 2048


class BinFile(NamedTuple):
    file: Path
    dtype: Dtype
    shape: list[int]
    format: int
    refers_to: str | None  # set in a stub
    offset: int
    size_bytes: int
    inode: tuple[int, int]

    def read(self) -> NDArray[np.uint8]:
        try:
            data = np.fromfile(self.file, np.uint8, count=self.size_bytes, offset=self.offset)
        except OSError as error:
            raise _damaged(self.file, f"cannot be read ({error.strerror})") from error
        if data.size < self.size_bytes:
            raise _damaged(self.file, "was cut short while it was being read")
        return data

    def check_size(self, size_bytes: int) -> None:
        """Refuse bytes, the file's own or those that it refers to, that do not fit its shape."""
        item_size = self.dtype.item_size
        if item_size is not None and item_size * math.prod(self.shape) != size_bytes:
            raise _damaged(
                self.file, f"has {size_bytes} bytes, which is not {self.dtype.name} {self.shape}"
            )


def data_header(dtype: Dtype, shape: Sequence[int], size_bytes: int) -> bytes:
    return _header(dtype, shape, 1, size_bytes, f"$Object.data=0,{size_bytes}")


def stub(dtype: Dtype, shape: Sequence[int], refers_to: str) -> bytes:
    return _header(dtype, shape, 0, 0, f"data={refers_to}")


def _header(dtype: Dtype, shape: Sequence[int], count: int, size_bytes: int, data: str) -> bytes:
    return (
        f"$Version=1.0\n$Object.Count={count}\n$Object.Length={size_bytes}\nformat={ND_FORMAT}\n"
        f"dtype={dtype.code}\ndims={','.join(map(str, shape))}\n{data}\n$End=1\n"
    ).encode()


def read_header(file: Path) -> BinFile:
    try:
        with file.open("rb", buffering=0) as stream:
            start, status = stream.read(_MAX_HEADER_BYTES), os.fstat(stream.fileno())
    except OSError as error:
        raise _damaged(file, f"cannot be read ({error.strerror})") from error
    text, end, _ = start.partition(_END)
    if not end:
        raise _damaged(file, 'has no header that ends in "$End=1"')
    lines = (line.partition("=") for line in text.decode(errors="replace").split("\n"))
    fields = {key: value for key, _, value in lines}

    def field(key: str, pattern: str) -> str:
        if key not in fields:
            raise _damaged(file, f'has no "{key}" in its header')
        if not re.fullmatch(pattern, fields[key]):
            raise _damaged(file, f'has "{key}={fields[key][:60]}" in its header')
        return fields[key]

    dims = field("dims", r"([0-9]{1,18}(,[0-9]{1,18}){0,63})?")
    found = BinFile(
        file=file,
        dtype=BY_CODE.get(int(field("dtype", r"-?[0-9]{1,9}")), UNDEFINED),
        shape=[int(size) for size in dims.split(",") if size],
        format=int(field("format", r"-?[0-9]{1,9}")),
        refers_to=fields.get("data"),
        offset=len(text) + len(end),
        size_bytes=int(field("$Object.Length", r"[0-9]{1,18}")),
        inode=(status.st_dev, status.st_ino),
    )
    if found.refers_to is None:
        found.check_size(found.size_bytes)
        present = status.st_size - found.offset
        if present < found.size_bytes:
            raise _damaged(file, f"is cut short, with {present} of its {found.size_bytes} bytes")
    return found


def _damaged(file: Path, problem: str) -> InputError:
    return InputError(f"{file}: {problem}; copy the dump again")
