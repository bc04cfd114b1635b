"""Computes the statistics of tensors from the bytes in their .bin files."""

from opscope.formats.atb.layout import Row
from opscope.formats.atb.scan import Entry
from opscope.kernels.buffers import summarise_bytes
from opscope.kernels.summary import statistics

STATISTIC_COLUMNS = frozenset(statistics([]))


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

        rows = [row for row, _ in tensors]
        columns = {name: c.tolist() for name, c in statistics(list(summaries.values())).items()}
        for nth, position in enumerate(summaries):
            rows[position] = rows[position] | {name: c[nth] for name, c in columns.items()}
        return rows
