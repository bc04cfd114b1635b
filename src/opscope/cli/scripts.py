"""`opscope scripts`."""

from typing import Annotated

import typer

from opscope.api.llama.preloading import preload_library
from opscope.api.running.attach import SHELL_FOLDER
from opscope.cli.answer import Json, answering

Ggml = Annotated[
    bool, typer.Option("--ggml", help="Print the path of llama.cpp's preload library instead.")
]


def scripts(ggml: Ggml = False, as_json: Json = False) -> None:
    """Print the folder of load.sh and unload.sh, or llama.cpp's preload library.

    After `source "$(opscope scripts)/load.sh"`, every Python process of the shell is dumped.
    With `LD_PRELOAD="$(opscope scripts --ggml)"`, llama.cpp honours GGML_GRAPH_PROFILE.
    """
    files = {name: SHELL_FOLDER / f"{name}.sh" for name in ("load", "unload")}
    with answering(as_json) as answer:
        if ggml:
            answer.give({"library": preload_library()}, [str(preload_library())])
        else:
            answer.give({"folder": SHELL_FOLDER, **files}, [str(SHELL_FOLDER)])
