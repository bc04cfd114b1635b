"""What `predict`, `plan` and `measure` say about the job flags that they were given."""

from collections.abc import Collection

from opscope.cli.comm.flags import unused
from opscope.comm.flags import Flags

_OF_A_LAUNCH = ("node_rank", "master_addr", "master_port", "computation_enable", "workload_only")


def flag_words(flags: Flags, without: Collection[str] = ()) -> list[str]:
    """Write flags as they would be typed."""
    words = []
    for name, value in flags.items():
        if name not in (*without, *_OF_A_LAUNCH, "rank"):
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--{name}=false")
            else:
                words += [f"--{name}", str(value)]
    return words


def say_not_run(flags: Flags, command: str) -> None:
    unused(flags, (*_OF_A_LAUNCH, "epoch_num"), f"{command} runs no workload")
    unused(flags, ["rank"], f"{command} looks at every pipeline stage")
    unused(flags, ["gpu_type"], "it only labels a device")
