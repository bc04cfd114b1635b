"""See what every op of a PyTorch model computed and what it cost.

The names in `__all__` are the whole public interface; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opscope.api.asserting import assert_close
    from opscope.api.comparing import compare
    from opscope.api.diffing import diff
    from opscope.api.dumping import dump
    from opscope.api.inspecting import inspect
    from opscope.api.profiling import profile
    from opscope.api.runs import load_run
    from opscope.errors import InputError

__all__ = [
    "InputError",
    "assert_close",
    "compare",
    "diff",
    "dump",
    "inspect",
    "load_run",
    "profile",
]

# Imported on first use, so that reading a run and `--help` never wait for torch.
_HOMES = {
    "InputError": ("opscope.errors", "InputError"),
    "assert_close": ("opscope.api.asserting", "assert_close"),
    "compare": ("opscope.api.comparing", "compare"),
    "diff": ("opscope.api.diffing", "diff"),
    "dump": ("opscope.api.dumping", "dump"),
    "inspect": ("opscope.api.inspecting", "inspect"),
    "load_run": ("opscope.api.runs", "load_run"),
    "profile": ("opscope.api.profiling", "profile"),
    "__version__": ("opscope.version", "VERSION"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opscope' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted(_HOMES)
