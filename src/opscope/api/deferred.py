"""Each kind of run has code of its own, which no other kind should have to wait for."""

from importlib import import_module
from typing import Any


def defined_in(home: str, name: str) -> Any:
    """Import a module of this package, as `profiles.views`, and return one of its names."""
    return getattr(import_module(f"opscope.api.{home}"), name)
