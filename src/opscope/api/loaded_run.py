"""A run, as users hold it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from opscope.errors import InputError, closest
from opscope.report.notebook import Displayed
from opscope.store.run import RunFolder

if TYPE_CHECKING:
    import torch

    from opscope.report.page.cards import Section

_LOOKUP_KEYS = ("path", "kernel", "phase", "call", "role", "index")
_LOOKUP_COLUMNS = (*_LOOKUP_KEYS, "round", "rank", "note", "dtype", "shape", "payload", "view")
_MAIN_TABLES = {
    "profile": "timings",
    "rules": "stats",
    "harm": "harms",
    "workload": "events",
    "prediction": "events",
}


class Run(Displayed):
    """A recorded run. Get one from `opscope.load_run`."""

    def __init__(self, store: RunFolder) -> None:
        self._store = store
        self._rows_of: tuple[int, int] | None = None
        self._rows: dict[tuple[Any, ...], dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _section(self) -> "Section":
        from opscope.api.reports.sources import section_of_run

        return section_of_run(self._store)

    def _records(self) -> "list[dict[str, Any]] | pa.Table":
        if (kind := str(self.manifest.get("kind"))) == "plan":
            return list(self.manifest["plan"]["layouts"])
        return self.table(_MAIN_TABLES.get(kind, "tensors"))

    @property
    def folder(self) -> Path:
        return self._store.folder

    @property
    def manifest(self) -> dict[str, Any]:
        """The format version, command, package versions, hardware and model tree."""
        return self._store.manifest

    @property
    def notices(self) -> list[str]:
        """What the recorder had to say: compiled code, an idle filter, why it stopped."""
        return self._store.notices()

    def table(self, name: str) -> pa.Table:
        """Return every rank's rows of a table, such as `tensors`, `timings` or `stats`."""
        return self._store.table(name)

    def tensor(
        self,
        path: str,
        role: str = "output",
        index: int = 0,
        round: int = 0,
        kernel: str | None = None,
        phase: str = "forward",
        call: int = 0,
        rank: int = 0,
    ) -> "torch.Tensor":
        """Return a stored tensor, on the CPU, with the dtype and shape that it had."""
        import torch

        key = (path, kernel, phase, call, role, index)
        if self._rows_of != (rank, round) or key not in self._rows:
            self._load_round(rank, round)
        if key not in self._rows:
            raise InputError(f"{self.folder}: {self._explain_missing(key, rank, round)}")
        row = self._rows[key]
        dtype = getattr(torch, row["dtype"], None)
        place = f'{self.folder}: {role} {index} of "{path}"'
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"{place} is {row['dtype']}, which this torch does not have")
        if 0 in (row["shape"] or ()):
            return torch.empty(row["shape"], dtype=dtype)
        if row["payload"] is None and row["note"]:
            raise InputError(f"{place} has no stored values ({row['note']})")
        if row["payload"] is None:
            raise InputError(f'{place}: its values were not stored; record with task="tensor"')
        return torch.from_numpy(self._store.payload(row)).view(dtype).reshape(row["shape"])

    def _load_round(self, rank: int, round: int) -> None:
        self._rows = {
            tuple(row[key] for key in _LOOKUP_KEYS): row
            for batch in self._store.batches("tensors", rank, _LOOKUP_COLUMNS)
            for row in batch.filter(pc.equal(batch["round"], round)).to_pylist()
        }
        self._rows_of = rank, round

    def _explain_missing(self, key: tuple[Any, ...], rank: int, round: int) -> str:
        matching = list(self._rows)
        if not matching:
            return f'rank {rank} recorded nothing in round {round}; see the table "rounds"'
        for position, (part, value) in enumerate(zip(_LOOKUP_KEYS, key, strict=True)):
            present = {other[position] for other in matching}
            if value not in present:
                nearest = closest(str(value), map(str, present))
                place = "" if part == "path" else f' of "{key[0]}"'
                return f'no tensor{place} has {part} "{value}"; the closest is "{nearest}"'
            matching = [other for other in matching if other[position] == value]
        raise AssertionError("the tensor is there")
