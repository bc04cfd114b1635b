"""msProbe's names for ops, in our terms."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

GRADIENTS = "parameters_grad"

_NUMBER = "[0-9]{1,9}"
_MODULE = re.compile(
    rf"Module\.(?:(.*)\.)?([^.]+)\.(forward|backward|{GRADIENTS})(?:\.({_NUMBER}))?"
)
_API = re.compile(rf"(.+)\.({_NUMBER})\.(forward|backward)")
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "CheckpointWrapper"}
_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Name(NamedTuple):
    """`Module.blocks.0.Block.forward.1`, or `Torch.addmm.7.backward`."""

    module: str | None  # None for an API
    type: str
    part: str  # forward, backward or parameters_grad
    number: int  # which forward call of the step

    def in_part(self, part: str) -> "Name":
        return self if part == self.part else Name(self.module, self.type, part, self.number)

    @property
    def forward(self) -> "Name":
        return self.in_part("forward")

    @property
    def backward(self) -> "Name":
        return self.in_part("backward")

    @property
    def is_wrapper(self) -> bool:
        return self.module is not None and self.type in _WRAPPERS


@functools.lru_cache(1 << 16)  # Each name is in three files of every step.
def parse_name(text: str) -> Name | None:
    if not text.isprintable():
        return None
    if found := _MODULE.fullmatch(text):
        return Name(found[1] or "", found[2], found[3], int(found[4] or 0))
    if found := _API.fullmatch(text):
        return Name(None, found[1], found[3], int(found[2]))
    return None


def bare_paths(names: Iterable[Name], are_all: bool) -> dict[str, str]:
    """Map msProbe's paths to those of `named_modules()` without wrappers."""
    modules = {name.module for name in names if name.module is not None}
    parts = {m: [part for part in m.split(".") if part not in _WRAPPED] for m in modules}
    # A model that was given in a list has its position in front. Unlike the first module of a
    # Sequential, that is never an op itself, which shows only if every op is known.
    if are_all and all(p[:1] == ["0"] for p in parts.values()) and "0" not in modules:
        parts = {module: p[1:] for module, p in parts.items()}
    if all(p[:1] == ["module"] for p in parts.values() if p):  # DDP
        parts = {module: p[1:] for module, p in parts.items()}
    return {module: ".".join(p) for module, p in parts.items()}
