"""What an inspection keeps beside its tables (docs/format.md). This file does not need torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.errors import InputError
from opscope.store.folder import locked
from opscope.store.manifest import MANIFEST, read_manifest, write_json
from opscope.store.run import RunFolder

KEY = "inspection"


@dataclass(frozen=True)
class Emulation:
    # By path, in the order in which the modules returned.
    outlier_ratios: dict[str, float] = field(default_factory=dict)
    # By format, and then by path.
    errors: dict[str, dict[str, float]] = field(default_factory=lambda: {"int8": {}, "fp8": {}})
    # By format: of the model's output, with every op in that format.
    output_errors: dict[str, float] = field(default_factory=dict)
    # By path: the names by which rules know the module's linear layers.
    linears: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Traffic:
    flags: dict[str, Any]
    layout: str
    batch: str
    # Whether `opscope comm` can describe the model from its config.
    is_published: bool
    # By path, and then by group.
    sent_bytes: dict[str, dict[str, int]]


@dataclass
class Study:
    """In the record of the rank that made it. A stage that failed has left its part empty."""

    # When each of the timed calls began and ended.
    calls_ns: list[tuple[int, int]] = field(default_factory=list)
    profiled_calls: int = 0
    # Whether other programs wanted the cores, and how many threads gave way to one for that.
    was_busy: bool = False
    crowded_threads: int | None = None
    # How many of a program's rounds went by without their values being read.
    unread_rounds: int = 0
    emulation: Emulation = field(default_factory=Emulation)
    # By path: on one thread, as it is and in INT8.
    int8_times_ns: dict[str, tuple[float, float]] = field(default_factory=dict)
    traffic: Traffic | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """In the manifest: what was inspected, so that commands can be suggested for it."""

    title: str
    # The words of the command's TARGET; none for a model in Python.
    target: list[str] = field(default_factory=list)
    world_size: int = 1


def save_origin(folder: Path, origin: Origin) -> None:
    with locked(folder):
        write_json(folder / MANIFEST, read_manifest(folder) | {KEY: vars(origin)})


def read_stored(store: RunFolder) -> tuple[Origin, int, Study]:
    """Return the rank that speaks for all, too."""
    ranks = store.ranks()
    rank = next((rank for rank in ranks if KEY in store.rank_record(rank)), None)
    fields = {} if rank is None else store.rank_record(rank)[KEY]
    try:
        traffic = fields.get("traffic")
        parts = {"emulation": Emulation(**fields.get("emulation", {}))}
        study = Study(**fields | parts | {"traffic": traffic and Traffic(**traffic)})
        origin = Origin(**store.manifest.get(KEY) or {"title": store.folder.name})
    except (TypeError, AttributeError) as error:
        raise InputError(f"{store.folder}: damaged ({error}); copy the run again") from None
    return origin, min(ranks, default=0) if rank is None else rank, study
