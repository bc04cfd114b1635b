"""Finds the tensors and the scalars in whatever an op takes or returns."""

import dataclasses
import enum
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opscope.ops.op import Args, Kwargs
from opscope.ops.unit import Unit
from opscope.torch_private.modules import forward_of

SCALAR_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, slice}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_SEQUENCES, _NUMPY_SCALARS = (tuple, list), (np.number, np.bool_)
_MAX_DEPTH = 8
# An object of no known kind may lead to the whole program; look only this far into it.
_OBJECT_DEPTH = 2
_NEVER_OPENED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)

Keyed = list[tuple[str, Any]]


class Contents:
    """Tensors in flattened order and scalars, each under a key such as `hidden_states.0`."""

    __slots__ = ("caches", "scalars", "tensors")

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self.tensors: Keyed = []
        self.scalars: Keyed = []
        self.caches: Keyed = []
        self._add(items, "", ())

    def open_caches(self, layer: int | None) -> None:
        """Add one layer of each KV cache, or all. They come last, so they shift no index."""
        for key, cache in self.caches:
            for name, part in _cache_parts(cache, layer):
                state = vars(part).items()
                self.tensors += [
                    (f"{key}.{name}.{k}", v) for k, v in state if isinstance(v, Tensor)
                ]

    def _add(self, items: Iterable[tuple[Any, Any]], prefix: str, within: tuple[int, ...]) -> None:
        """`within` has the id of each container on the way here, to cut cycles."""
        for name, value in items:
            key = f"{prefix}{name}" if prefix else name
            if isinstance(value, Tensor):
                self.tensors.append((key, value))
            elif type(value) in SCALAR_TYPES:
                self.scalars.append((key, value))
            elif len(within) < _MAX_DEPTH and id(value) not in within:
                self._open(key, value, (*within, id(value)))

    def _open(self, key: str, value: Any, within: tuple[int, ...]) -> None:
        prefix = f"{key}." if key else ""
        if isinstance(value, _SEQUENCES):
            if SCALAR_TYPES.issuperset(map(type, value)):
                self.scalars.append((key, value))
            else:
                names = getattr(value, "_fields", None) or map(str, range(len(value)))
                self._add(zip(names, value, strict=False), prefix, within)
        elif isinstance(value, _NUMPY_SCALARS):
            self.scalars.append((key, value.item()))
        elif _is_cache(value.__class__):
            self.caches.append((key, value))
        elif isinstance(value, Mapping):
            self._add(((str(name), item) for name, item in value.items()), prefix, within)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value))
            self._add(((name, getattr(value, name, None)) for name in names), prefix, within)
        elif not isinstance(value, _NEVER_OPENED) and hasattr(value, "__dict__"):
            used_up = (0,) * (_MAX_DEPTH - _OBJECT_DEPTH - len(within))
            scalar_count = len(self.scalars)
            self._add(list(vars(value).items()), prefix, within + used_up)
            del self.scalars[scalar_count:]  # A config's hundred settings are not arguments.


@functools.cache
def _is_cache(cls: type) -> bool:
    bases = cls.__mro__
    return any(c.__name__ == "Cache" and c.__module__.startswith("transformers") for c in bases)


def _cache_parts(cache: Any, layer: int | None) -> Iterable[tuple[str, Any]]:
    for name, inner in vars(cache).items():
        if _is_cache(inner.__class__):  # An encoder-decoder's two caches.
            yield from ((f"{name}.{key}", part) for key, part in _cache_parts(inner, layer))
    layers = vars(cache).get("layers", ())
    for number in range(len(layers)) if layer is None else range(len(layers))[layer : layer + 1]:
        yield f"layers.{number}", layers[number]


def module_inputs(unit: Unit, args: Args, kwargs: Kwargs) -> Contents:
    names = unit.argument_names
    if len(args) > len(names):
        names += tuple(map(str, range(len(names), len(args))))
    named = zip(names, args, strict=False)
    contents = Contents(itertools.chain(named, kwargs.items()) if kwargs else named)
    # Every block is handed the whole cache. It is listed for the root, and for the attention
    # that owns a layer of it; listing it everywhere would grow with the square of the depth.
    if contents.caches:
        layer = vars(unit.module()).get("layer_idx")
        if unit.parent is None or (isinstance(layer, int) and unit.level != "container"):
            contents.open_caches(None if unit.parent is None else layer)
    return contents


def outputs(result: Any) -> Contents:
    contents = Contents((("", result),))
    contents.open_caches(None)
    return contents


def output_tensors(result: Any) -> list[tuple[Any, Tensor]]:
    return [(None, result)] if type(result) is Tensor else outputs(result).tensors


def tensors_in(value: Any) -> list[Tensor]:
    """For a kernel's arguments and results, which nest in lists and tuples alone."""
    if isinstance(value, Tensor):
        return [value]
    return [t for item in value for t in tensors_in(item)] if isinstance(value, _SEQUENCES) else []


def positional_names(module: Any) -> tuple[str, ...]:
    return _positional_names(module.__class__)


@functools.lru_cache(maxsize=1024)
def _positional_names(cls: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(forward_of(cls)).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        parameters = []
    return tuple(p.name for p in parameters if p.kind < inspect.Parameter.VAR_POSITIONAL) or ("0",)
