"""One of the two runs that are compared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.errors import InputError
from opscope.kernels.buffers import WIDENED
from opscope.ops.unit import units_from
from opscope.store.run import RunFolder
from opscope.values.diff.reader import RoundReader
from opscope.values.diff.rows import StoredTensor

Array = NDArray[Any]


class Side:
    def __init__(self, store: RunFolder, role: str) -> None:
        self.store, self.role = store, role
        readers = {rank: RoundReader(store, rank) for rank in store.ranks()}
        self.readers = {rank: reader for rank, reader in readers.items() if reader.row_counts}
        self.model = [entry for rank in self.readers for entry in store.rank_record(rank)["model"]]
        self.units = units_from(self.model)
        self.format = store.manifest.get("source_format")
        self.checksum_kind = store.manifest.get("checksum")
        self.lost: list[str] = []

    def values(self, row: StoredTensor) -> Array | None:
        """Return a row's values, or None if they were not stored or cannot be read."""
        assert row.shape is not None
        if row.payload is None:
            return None
        place = {"rank": row.op.rank, "payload": row.payload, "view": row.view, "shape": row.shape}
        try:
            return _decode(self.store.payload(place), row.dtype).reshape(row.shape)
        except (ValueError, TypeError) as error:
            unreadable = f"{row.dtype} {list(row.shape)} cannot be read"
            self.lost.append(str(error) if isinstance(error, InputError) else unreadable)
            row.payload = None
            return None


def _decode(data: NDArray[np.uint8], dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype.startswith("float8") and dtype in WIDENED:
        return WIDENED[dtype](data)
    return data.view(np.dtype(dtype))
