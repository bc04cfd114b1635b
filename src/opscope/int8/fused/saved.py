"""The descriptions of a model's blocks as JSON data, and fusing from that with no calibration."""

import inspect
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from opscope.errors import InputError, closest
from opscope.int8.fused.binding import check_parts
from opscope.int8.fused.convention import Call
from opscope.int8.fused.description import Description, UnfusableError
from opscope.int8.fused.fusing import BlockReport, attach, fused_forwards, unfuse
from opscope.int8.fused.parts import cache_layer_of, is_batch_first, linear_sizes, opened
from opscope.int8.fused.probing import check_unmasked
from opscope.torch_private.dispatcher import unobserved

FORMAT, VERSION = "opscope-blocks", 1
_FIX = "tune the model again"


def describe(model: nn.Module) -> dict[str, Any]:
    forwards = fused_forwards(model)
    blocks = {path: forward.described.model_dump(exclude_none=True) for path, forward in forwards}
    return {"format": FORMAT, "version": VERSION, "blocks": blocks}


def restore(model: nn.Module, data: object, source: str = "blocks.json") -> list[BlockReport]:
    """Fuse in place from what `describe` gave. If that is damaged, nothing is changed."""
    modules = dict(model.named_modules())
    described = {}
    for path, entry in _entries(data, source).items():
        if path not in modules:
            nearest = closest(str(path), modules)
            raise InputError(f'{source}: the model has no "{path}"; closest is "{nearest}"; {_FIX}')
        try:
            described[path] = Description.model_validate(entry)
            with unobserved():
                _check(opened(modules[path]), described[path])
        except ValidationError as errors:
            error = errors.errors()[0]
            key = ".".join(map(str, error["loc"])) or "the entry"
            raise InputError(f'{source}: block "{path}": {key}: {error["msg"]}; {_FIX}') from None
        except UnfusableError as reason:
            raise InputError(f'{source}: block "{path}": {reason}; {_FIX}') from None
    unfuse(model)
    return [attach(path, modules[path], entry) for path, entry in described.items()]


def _entries(data: object, source: str) -> dict[str, object]:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'{source}: its "format" is not "{FORMAT}"; {_FIX}')
    version, blocks = data.get("version"), data.get("blocks")
    if type(version) is int and version > VERSION:
        raise InputError(f"{source}: version {version} is newer than {VERSION}; upgrade opscope")
    if version != VERSION or not isinstance(blocks, dict):
        raise InputError(f'{source}: its "version" or its "blocks" are damaged; {_FIX}')
    return blocks


def _check(block: nn.Module, described: Description) -> None:
    """Probe the plainest call. Every other form is probed when it first comes."""
    check_parts(block, described)
    if described.cache_layer != cache_layer_of(block):
        raise UnfusableError(f"cache_layer {described.cache_layer} is not its place in the cache")
    if described.batch_first != is_batch_first(block):
        raise UnfusableError("batch_first is not its own")
    first, *others = list(inspect.signature(type(block).forward).parameters.values())[1:]
    width, _ = linear_sizes(block.get_submodule(described.linears["up"])) or (0, 0)
    kwargs: dict[str, Any] = {first.name: torch.empty(1, 1, width, dtype=torch.float32)}
    for parameter in others:
        if (
            parameter.default is parameter.empty
            and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ):
            kwargs[parameter.name] = None
    if described.rotary_argument is not None:
        size = described.rotary_size or 0
        if size % 2 or not 0 < size <= described.head_size:
            raise UnfusableError(f"rotary_size {size} does not fit its heads")
        kwargs[described.rotary_argument] = (torch.empty(1, 1, size),) * 2
    check_unmasked(described, block, Call(block, (), kwargs))
