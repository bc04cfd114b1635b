"""This process's place among those that were launched together."""

import hashlib
import os
import sys
from dataclasses import dataclass

# Equal in all the ranks of one launch, on every machine.
_SHARED_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    token: str | None = None  # None for a process on its own


def current_launch() -> Launch:
    distributed = sys.modules.get("torch.distributed")
    if _number("WORLD_SIZE") > 1:
        rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    elif distributed and distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    else:
        return Launch()
    shared = repr([world_size, *map(os.environ.get, _SHARED_VARIABLES)])
    return Launch(rank, world_size, hashlib.sha256(shared.encode()).hexdigest()[:16])


def local_rank() -> int:
    return _number("LOCAL_RANK")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
