"""Records the collectives of a program, or of a Hugging Face model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from opscope.api.running.attach import environment_for
from opscope.api.running.options import Options
from opscope.api.running.programs import Program
from opscope.api.workloads.recorded_runs import settle
from opscope.comm.flags import Flags
from opscope.comm.recording.setup import Setup, layout_in, setup_in
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.store.folder import check_free
from opscope.store.launch import current_launch
from opscope.store.workloads import create_workload

# Set for a program whose other ranks are to be pretended.
PRETEND_VARIABLE = "OPSCOPE_PRETEND_WORLD"
_ABOUT = {"source": "recorded", "steps": 1}


def record_program(
    program: Program, flags: Flags, root: str | None, out: Path | None, force: bool
) -> tuple[Path, int]:
    """Return the run and the program's exit code. With `world_size`, other ranks are pretended."""
    program.check()
    launch = current_launch()
    if extra := sorted(set(flags) - {"world_size", "rank"}):
        raise InputError(f"--{extra[0]} is for --model; a program sets its own")
    pretence = _pretence(flags) if flags else {}
    about = _ABOUT | {"world_size": flags.get("world_size", launch.world_size)}
    folder = create_workload(out, program.name, force, about, "measured")
    options = Options(kind="workload", root=root, is_supervised=True)
    code = program.run(environment_for(folder, options) | pretence)
    settle(folder, launch.rank if launch.token else None)
    return folder, code


def _pretence(flags: Flags) -> dict[str, str]:
    """Return what torchrun would tell the one rank that runs."""
    if "world_size" not in flags:
        raise InputError(
            "no world to record in; add --world_size N, and the other ranks are pretended"
        )
    if current_launch().token is not None:
        raise InputError(
            "--world_size pretends the other ranks, in one process; leave out either it or torchrun"
        )
    layout_in(flags)
    told = {"RANK": flags.get("rank", 0), "WORLD_SIZE": flags["world_size"]}
    alone = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "localhost", "MASTER_PORT": 0}
    return {name: str(value) for name, value in (told | alone | {PRETEND_VARIABLE: 1}).items()}


def record_model(request: ModelRequest, flags: Flags, out: Path | None, force: bool) -> Path:
    pretence, setup = _pretence(flags), setup_in(flags)
    check_free(out, force)

    import torch.distributed as dist

    from opscope.api.workloads.session import WorkloadSession
    from opscope.comm.recording.pretence import pretended_world
    from opscope.comm.recording.training import shard
    from opscope.inputs.hub import load_weightless
    from opscope.ops.roots import Roots

    model: Any = load_weightless(replace(request, dtype=setup.dtype))
    setup = _within_positions(setup, model.config, is_typed="seq_length" in flags)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    with pretended_world(flags.get("rank", 0), flags["world_size"]):
        dist.init_process_group()
        trainer = shard(model, setup)
        about = _ABOUT | {"world_size": flags["world_size"], "parameters": parameters}
        os.environ.update(pretence)
        folder = create_workload(out, request.name, force, about, "measured")
        session = WorkloadSession(Roots(model), folder, Options(kind="workload"))
        session.start()
        try:
            _materialise(model)
            trainer.train()
        finally:
            session.stop()
            dist.destroy_process_group()
            for name in pretence:
                del os.environ[name]
    settle(folder)
    return folder


def _within_positions(setup: Setup, config: Any, is_typed: bool) -> Setup:
    limit = getattr(config, "max_position_embeddings", None) or setup.seq_length
    # Rotary positions stretch; a table of them does not.
    if setup.seq_length <= limit or getattr(config, "rope_parameters", None):
        return setup
    if is_typed:
        raise InputError(
            f"seq_length={setup.seq_length} is more than the model's {limit} positions; "
            f"give --seq_length {limit} or less"
        )
    return replace(setup, seq_length=limit)


def _materialise(model: Any) -> None:
    model.to_empty(device="cpu")
    # `to_empty` unties them. FSDP has its own note of which are shared.
    if not hasattr(model, "unshard"):
        model.tie_weights()
    for buffer in model.buffers():
        buffer.zero_()
