"""The answer, as each rank keeps it in the run. Reading it needs no torch."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from opscope.errors import InputError
from opscope.ops.identity import OpId
from opscope.store.folder import origin_file
from opscope.store.manifest import read_json, write_json

# The path of the kernels that belong to no module: the loss, clipping, the optimiser.
OUTSIDE = "outside"


@dataclass(frozen=True)
class Origin:
    """docs/format.md explains each field."""

    name: str
    path: str
    kernel: str | None
    phase: str
    round: int
    call: int
    rank: int
    value: str
    cause: str
    tensor: str | None
    source: str | None
    forward_kernel: str | None
    torch_source: str | None
    arguments: dict[str, Any]
    came_from: dict[str, Any] | None
    surfaced_in: dict[str, Any] | None
    moment: list[int]
    tensors: list[dict[str, Any]]

    @property
    def op(self) -> OpId:
        return OpId(*(getattr(self, name) for name in OpId._fields))

    def write(self, folder: Path) -> None:
        file = origin_file(folder, self.rank)
        file.parent.mkdir(exist_ok=True)
        write_json(file, asdict(self))


def read_origins(folder: Path) -> list[Origin]:
    """List each rank's, earliest first. Whoever only received a NaN comes last."""
    found = map(_read, origin_file(folder, 0).parent.glob("rank-*.json"))
    return sorted(found, key=lambda o: (o.cause == "received", o.moment, o.rank))


def first_origin(folder: Path) -> Origin | None:
    return next(iter(read_origins(folder)), None)


def _read(file: Path) -> Origin:
    content = read_json(file)
    try:
        return Origin(**{field.name: content[field.name] for field in fields(Origin)})
    except KeyError as error:
        raise InputError(f"{file}: damaged (it has no {error}); copy the run again") from None
