"""What `comm replay` and `comm suite` share: how to run, and which rank answers."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from opscope.cli.answer import Answer
from opscope.cli.comm.flags import unused
from opscope.comm.flags import TIME_SOURCES, Flags, switched_on
from opscope.errors import InputError

if TYPE_CHECKING:
    from opscope.comm.replaying.task import Outcome, Settings

Nproc = Annotated[int | None, typer.Option(metavar="N", min=1, help="Start N ranks here.")]
Compute = Annotated[
    str | None,
    typer.Option(help="wait, for the workload's times (the default); kernels; or none."),
]
Scale = Annotated[
    float | None,
    typer.Option(help="Shrink sizes and times by this factor, and fold groups onto the launch."),
]
WarmUp = Annotated[int, typer.Option(metavar="N", min=0, help="Steps that are not measured.")]
Device = Annotated[
    str | None, typer.Option(help="cpu (gloo) or cuda (NCCL). [default: cuda, if any]")
]
Timeout = Annotated[float, typer.Option(help="Seconds without progress that end the replay.")]


def settings_of(
    flags: Flags,
    compute: str | None,
    scale: float | None,
    warm_up: int,
    device: str | None,
    timeout: float,
    force: bool,
) -> "Settings":
    from opscope.comm.replaying.task import Settings

    timed = switched_on(flags, (*TIME_SOURCES, "cluster"))
    compute = compute or ("kernels" if flags.get("computation_enable") and not timed else "wait")
    if compute not in ("wait", "kernels", "none"):
        raise InputError(f'--compute: "{compute}" is not one of wait, kernels, none')
    if compute != "wait" and timed:
        raise InputError(
            f"--{timed[0]} gives times to wait for, unlike --compute {compute}; keep one"
        )
    if scale is not None and not 0 < scale <= 1:
        raise InputError(f"--scale {scale:g} cannot be used; give a factor above 0 and up to 1")
    if compute == "kernels" and scale not in (None, 1):
        raise InputError("--scale cannot shrink real kernels; use --compute wait")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f'--device: "{device}" is not one of cpu, cuda')
    if not 1 <= timeout < math.inf:
        raise InputError(f"--timeout {timeout:g} cannot be used; give 1 second or more")
    unused(flags, ["rank"], "every rank is replayed")
    unused(flags, ["gpu_type"], "the device is the one that is here")
    return Settings(compute, warm_up, scale, device, timeout, force)


@contextlib.contextmanager
def speaking_for_all(answer: Answer, outcome: "Outcome") -> Iterator[int]:
    """Let the first rank that is left give the answer, with the exit code that this yields."""
    from opscope.comm.replaying.launching import exit_now
    from opscope.store.launch import current_launch

    launch = current_launch()
    if outcome.failure is None:
        answer.leave_to_rank_0(0)
        yield 0
    elif launch.token is None:
        yield 1
    else:
        left = (rank for rank in range(launch.world_size) if rank not in outcome.failure.ranks)
        if launch.rank == next(left, 0):
            with contextlib.suppress(typer.Exit):
                yield 1
        exit_now(1)
