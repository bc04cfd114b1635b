"""`opscope scripts`."""

from opscope.api.attach import SHELL_FOLDER
from opscope.cli.answer import Json, answering


def scripts(as_json: Json = False) -> None:
    """Print the folder of load.sh and unload.sh.

    After `source "$(opscope scripts)/load.sh"`, every Python process of the shell is dumped.
    """
    files = {name: SHELL_FOLDER / f"{name}.sh" for name in ("load", "unload")}
    with answering(as_json) as answer:
        answer.give({"folder": SHELL_FOLDER, **files}, [str(SHELL_FOLDER)])
