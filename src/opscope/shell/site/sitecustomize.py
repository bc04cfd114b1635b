"""Python imports this as it starts, wherever this folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _attach() -> None:
    try:
        from opscope.api.running.attach import attach_from_environment
    except ImportError:
        if importlib.util.find_spec("torch") is not None:
            sys.stderr.write(f"opscope: not installed for {sys.executable}, so it is not dumped\n")
        return
    attach_from_environment()


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).resolve().parent
    rest = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# The other one goes first: it may be what makes opscope or torch importable.
try:
    _run_the_one_that_this_hides()
finally:
    _attach()
