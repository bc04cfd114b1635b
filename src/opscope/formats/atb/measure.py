"""Computes the statistics of tensors from the bytes in their .bin files."""

from opscope.formats.atb.layout import Row
from opscope.formats.atb.scan import Entry
from opscope.formats.statistics import with_statistics
from opscope.kernels.buffers import summarise_bytes


class Measurer:
    """Reads a file once, though stubs name it or it is linked into round after round."""

    def __init__(self) -> None:
        self._last_round: dict[tuple[tuple[int, int], str], bytes] = {}

    def measure(self, tensors: list[tuple[Row, Entry]]) -> list[Row]:
        """Return one round's rows, with the statistics of those that have bytes replaced."""
        known: dict[tuple[tuple[int, int], str], bytes] = {}
        summaries = {}
        for position, (_, entry) in enumerate(tensors):
            if entry.header and entry.holder and entry.header.dtype.item_size:
                dtype = entry.header.dtype.name
                key = entry.holder.inode, dtype
                summary = known.get(key) or self._last_round.get(key)
                known[key] = summaries[position] = summary or summarise_bytes(
                    entry.holder.read(), dtype
                )
        self._last_round = known

        return with_statistics([row for row, _ in tensors], summaries)
