"""What to install when an optional package is missing or too old.

The advice names the packages themselves. opscope is on no index, so `opscope[extra]` would fetch
nothing, or a stranger's code.
"""

import re
import sys
from importlib import metadata

from opscope.errors import InputError
from opscope.messages import gist, shell_line

_DISTRIBUTIONS = {"PIL": "pillow"}


def install_command(package: str) -> str:
    """Return the command that installs a package, and the rest of an extra that it leads."""
    extras: dict[str, list[str]] = {}
    for line in metadata.requires("opscope") or ():
        requirement, _, marker = line.partition(";")
        if marker:
            extras.setdefault(marker, []).append(requirement.strip())
    wanted = next((group for group in extras.values() if _name(group[0]) == package), None)
    alone = [each for group in extras.values() for each in group if _name(each) == package]
    return shell_line("pip", "install", *(wanted or alone[:1] or package.split()))


def missing_package(place: str, error: ImportError) -> InputError:
    module = (error.name or "").partition(".")[0]
    package = _DISTRIBUTIONS.get(module, module)
    if version := getattr(sys.modules.get(module), "__version__", None):
        return InputError(
            f"{place} cannot use {package} {version}: {gist(error)}; "
            f"run {install_command(package)} --upgrade"
        )
    # transformers checks for optional packages itself, and names them only in its text.
    found = re.search(r"requires the (\S+) library|pip install (?:-U )?([\w -]+)", str(error))
    if found and not package:
        named = (found[1] or found[2]).strip()
        package = _DISTRIBUTIONS.get(named, named.lower())
    if not package:
        return InputError(f"{place} needs a package that is missing: {gist(error)}; install it")
    return InputError(f"{place} needs the {package} package; run {install_command(package)}")


def _name(requirement: str) -> str:
    return re.split(r"[<>=!~ ]", requirement)[0]
