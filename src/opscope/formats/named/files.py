"""Lists the tensors in .npz, .npy and .safetensors files, reading only their headers."""

import contextlib
import functools
import json
import math
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.inputs.words import shown
from opscope.messages import counted
from opscope.store.payloads import SAFETENSORS_DTYPES

_SUFFIXES = (".npz", ".npy", ".safetensors")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHUNK_BYTES = 1 << 22
_DTYPES = {code: name for name, code in SAFETENSORS_DTYPES.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_NUMPY_DTYPES = {*_DTYPES.values(), "complex128"}
# What zipfile and NumPy raise for a damaged or encrypted file.
_FAULTS = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, OverflowError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error, MemoryError),
)

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class Stored(NamedTuple):
    key: str
    file: Path
    dtype: str
    shape: list[int]
    open: Opener
    offset: int
    size_bytes: int
    numpy_dtype: np.dtype[Any] | None = None
    is_column_major: bool = False

    def read(self) -> NDArray[np.uint8]:
        """Return its bytes, row-major and little-endian."""
        try:
            data = np.empty(self.size_bytes, np.uint8)
            with self.open() as stream:
                stream.seek(self.offset)
                for start in range(0, len(data), _CHUNK_BYTES):
                    part = data[start : start + _CHUNK_BYTES]
                    part.data[:] = stream.read(len(part))
        except _FAULTS as error:
            raise InputError(
                f"{self.file}: {shown(self.key)} is cut off or damaged; save or copy it again"
            ) from error
        if self.numpy_dtype is None or not data.size:
            return data
        values = data.view(self.numpy_dtype).reshape(
            self.shape, order="F" if self.is_column_major else "C"
        )
        little = values.astype(self.numpy_dtype.newbyteorder("<"), order="C", copy=False)
        return little.reshape(-1).view(np.uint8)


def tensor_files(path: Path) -> list[Path]:
    """Return the file itself, or those directly in a folder, if they are of a known kind."""
    try:
        files = list(path.iterdir()) if path.is_dir() else [path]
        # macOS leaves "._name" beside each file that it copies.
        visible = (file for file in files if file == path or not file.name.startswith("._"))
        return sorted(f for f in visible if f.suffix.lower() in _SUFFIXES and f.is_file())
    except OSError:
        return []


class Listing:
    def __init__(self, files: list[Path]) -> None:
        self.tensors: list[Stored] = []
        self.notices: list[str] = []
        self.damage: list[str] = []
        readers = {
            ".npz": self._add_npz,
            ".npy": self._add_npy,
            ".safetensors": self._add_safetensors,
        }
        for file in files:
            suffix = file.suffix.lower()
            with self._reporting(f"{file}: cut off, or not a {suffix} file"):
                readers[suffix](file)

    @contextlib.contextmanager
    def _reporting(self, problem: str) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            self.damage.append(f"{error.filename}: cannot be read; check its permissions")
        except _FAULTS:
            self.damage.append(f"{problem}; save or copy it again")

    def _add_npz(self, file: Path) -> None:
        # It stays open, since opening reads the whole list of members.
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                key = member.filename.removesuffix(".npy")
                with self._reporting(f"{file}: {shown(key)} is cut off or damaged"):
                    opener = functools.partial(archive.open, member)
                    self._add_array(key, file, opener, member.file_size)

    def _add_npy(self, file: Path) -> None:
        self._add_array(file.stem, file, functools.partial(_open, file), file.stat().st_size)

    def _add_array(self, key: str, file: Path, opener: Opener, file_bytes: int) -> None:
        with opener() as stream, warnings.catch_warnings(action="ignore"):
            is_first = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first
                else np.lib.format.read_array_header_2_0
            )
            shape, is_column_major, dtype = read(stream)
            offset = stream.tell()
        name = dtype.name
        if dtype.str == "|V2" and not dtype.names:
            name = "bfloat16"
            self.notices.append(f"{file}: NumPy's 2-byte void was read as bfloat16")
        if name not in _NUMPY_DTYPES:
            self._skip(key, file, "a pickled object" if dtype.hasobject else f"of dtype {dtype}")
            return
        size_bytes = _count(list(shape)) * dtype.itemsize
        if offset + size_bytes > file_bytes:
            raise EOFError
        self.tensors.append(
            Stored(key, file, name, list(shape), opener, offset, size_bytes, dtype, is_column_major)
        )

    def _add_safetensors(self, file: Path) -> None:
        # By hand, since the library gives bfloat16 and fp8 only to torch, and no cut-off file.
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError
            header = dict(json.loads(stream.read(header_bytes)))
            file_bytes = os.fstat(stream.fileno()).st_size
        header.pop("__metadata__", None)
        start, lost, opener = 8 + header_bytes, 0, functools.partial(_open, file)
        for key, entry in header.items():
            with self._reporting(f"{file}: {shown(str(key))} is damaged"):
                code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
                if code not in _DTYPES:
                    self._skip(key, file, f"of dtype {code}")
                elif not isinstance(key, str) or _count([begin]) + _bytes_of(code, shape) != _count(
                    [end]
                ):
                    raise ValueError
                elif start + end > file_bytes:
                    lost += 1
                else:
                    self.tensors.append(
                        Stored(key, file, _DTYPES[code], shape, opener, start + begin, end - begin)
                    )
        if lost:
            self.damage.append(
                f"{file}: cut off, which lost {counted(lost, 'tensor')} of {len(header):,}; "
                "save or copy it again"
            )

    def _skip(self, key: str, file: Path, what: str) -> None:
        self.notices.append(
            f"{file}: {shown(key)} is {what}, and was left out; save it as an array of numbers"
        )


def _open(file: Path) -> IO[bytes]:
    return file.open("rb")


def _count(shape: list[int]) -> int:
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError
    return math.prod(shape)


def _bytes_of(code: str, shape: list[int]) -> int:
    bits = re.search("[0-9]+", code)
    return _count(shape) * (int(bits[0]) // 8 if bits else 1)
