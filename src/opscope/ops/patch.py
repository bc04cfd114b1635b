"""Replacing an attribute for a while, when others may replace it too and leave in any order."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        self._owner, self._name = owner, name
        inner = getattr(owner, name)
        self._wrapper: Any = functools.update_wrapper(wrap(inner), inner, updated=())
        vars(self._wrapper)["opscope_patch"] = self
        self._inner = inner
        self._inherited = name not in vars(owner)
        self._removed = False
        setattr(owner, name, self._wrapper)

    def remove(self) -> None:
        """Undo it now or, if another patch lies on top, when that one is removed."""
        self._removed = True
        while True:
            patch = getattr(getattr(self._owner, self._name), "opscope_patch", None)
            if patch is None or not patch._removed:
                return
            if getattr(self._owner, self._name) is not patch._wrapper:  # Someone else's copy.
                return
            if patch._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, patch._inner)
