"""Replays workloads: under torchrun, or on ranks that are started here."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opscope.comm.flags import Flags
from opscope.comm.replaying.task import Failure, Outcome, Settings, Task
from opscope.errors import InputError
from opscope.store.launch import current_launch

# Beyond the time-out: what the survivors need for a roll call and to write their results.
_GRACE_S = 20


def launch_size(nproc: int | None, flags: Flags) -> int | None:
    """Return how many ranks will run, or None if nothing says."""
    per_node = nproc or flags.get("nproc_per_node")
    size: int | None = per_node and per_node * flags.get("nnodes", 1)
    if _is_launched(flags):
        launched = current_launch().world_size
        if nproc is not None and "nnodes" not in flags:
            raise InputError("--nproc starts the ranks itself; leave out either it or torchrun")
        if size not in (None, launched):
            raise InputError(
                f"--nproc_per_node and --nnodes make {size} ranks, and torchrun launched "
                f"{launched}; leave out either them or torchrun"
            )
        return launched
    if size == 1 or (size is None and "TORCHELASTIC_RUN_ID" in os.environ):
        raise InputError("one rank sends nothing; launch 2 or more")
    return size


def _is_launched(flags: Flags) -> bool:
    """On AICB's clusters, WORLD_SIZE and RANK count machines, and are passed on as its flags."""
    is_a_machine = flags.get("nnodes", 1) > 1 and "LOCAL_RANK" not in os.environ
    return current_launch().token is not None and not is_a_machine


def replay(tasks: Sequence[Task], settings: Settings, size: int, flags: Flags) -> Outcome:
    """After a failure under torchrun, leave by `exit_now`: threads may be blocked."""
    is_launched = _is_launched(flags)
    if not is_launched and flags.get("nnodes", 1) > 1:
        _hand_to_torchrun(flags, size)

    from opscope.comm.replaying.launching import run_ranks
    from opscope.comm.replaying.rank import RankReplay
    from opscope.comm.replaying.world import World

    def replay_here(store_file: str | None) -> Outcome:
        return RankReplay(World(settings.device, store_file, settings.timeout_s), settings).run(
            tasks
        )

    if is_launched:
        return replay_here(None)
    grace_s = settings.timeout_s + _GRACE_S
    return _outcome_of(run_ranks(size, lambda file: replay_here(file).as_dict(), grace_s, _blamed))


def _blamed(ending: dict[str, Any] | None) -> list[int]:
    failure = ending and Outcome.from_dict(ending).failure
    return failure.ranks if failure else []


def _outcome_of(endings: Sequence[dict[str, Any] | None]) -> Outcome:
    outcomes = [Outcome.from_dict(ending) for ending in endings if ending]
    outcome = max(outcomes, key=lambda each: len(each.folders), default=Outcome())
    lost = [rank for rank, ending in enumerate(endings) if not ending]
    if lost and outcome.failure is None:
        return replace(outcome, failure=Failure(lost, "died"))
    return outcome


def _hand_to_torchrun(flags: Flags, size: int) -> None:
    """Across machines, AICB's launcher flags are torchrun's."""
    if missing := [name for name in ("node_rank", "master_addr") if name not in flags]:
        raise InputError(f"--nnodes {flags['nnodes']} needs --{missing[0]} too; give it")
    told = {"master_port": 29500} | flags | {"nproc_per_node": size // flags["nnodes"]}
    names = ("nnodes", "node_rank", "nproc_per_node", "master_addr", "master_port")
    options = [f"--{name}={told[name]}" for name in names]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    os.execv(sys.executable, [*torchrun, "-m", "opscope", *sys.argv[1:]])
