"""See what every op of a PyTorch model computed, cost, can bear in precision, and sends.

The names in `__all__` are the whole public interface; every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opscope.api.diffs.asserting import assert_close
    from opscope.api.diffs.comparing import compare
    from opscope.api.diffs.diffing import diff
    from opscope.api.dumps.dumping import dump
    from opscope.api.inspections.inspecting import inspect
    from opscope.api.profiles.profiling import profile
    from opscope.api.rules.ruling import (
        infer_and_assign_layer_names,
        register_feature,
        register_linear,
        rules,
        step,
    )
    from opscope.api.runs import load_run
    from opscope.api.tunings.tuning import load_model, tune
    from opscope.errors import InputError

__all__ = [
    "InputError",
    "assert_close",
    "compare",
    "diff",
    "dump",
    "infer_and_assign_layer_names",
    "inspect",
    "load_model",
    "load_run",
    "profile",
    "register_feature",
    "register_linear",
    "rules",
    "step",
    "tune",
]

# Imported on first use, so that reading a run and `--help` never wait for torch.
_HOMES = {
    "InputError": ("opscope.errors", "InputError"),
    "assert_close": ("opscope.api.diffs.asserting", "assert_close"),
    "compare": ("opscope.api.diffs.comparing", "compare"),
    "diff": ("opscope.api.diffs.diffing", "diff"),
    "dump": ("opscope.api.dumps.dumping", "dump"),
    "inspect": ("opscope.api.inspections.inspecting", "inspect"),
    "load_run": ("opscope.api.runs", "load_run"),
    "profile": ("opscope.api.profiles.profiling", "profile"),
    "load_model": ("opscope.api.tunings.tuning", "load_model"),
    "infer_and_assign_layer_names": ("opscope.api.rules.ruling", "infer_and_assign_layer_names"),
    "register_feature": ("opscope.api.rules.ruling", "register_feature"),
    "register_linear": ("opscope.api.rules.ruling", "register_linear"),
    "rules": ("opscope.api.rules.ruling", "rules"),
    "step": ("opscope.api.rules.ruling", "step"),
    "tune": ("opscope.api.tunings.tuning", "tune"),
    "__version__": ("opscope.version", "VERSION"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opscope' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted(_HOMES)
