"""The work that the PyTorch profiler's benchmarks time, and the tools that they compare."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, DynamicCache

import opscope

Round = Callable[[], object]
Tool = Callable[[torch.nn.Module], AbstractContextManager[object]]


@dataclass(frozen=True)
class Work:
    title: str
    model: torch.nn.Module
    # Sets the scene, untimed, and returns what runs one round.
    prepare: Callable[[], Round]


def prefill() -> Work:
    model = _load("distilbert/distilgpt2")
    tokens = torch.randint(0, 40_000, (1, 128))
    return Work("distilgpt2, prefill of 128 tokens", model, lambda: lambda: model(tokens))


def decode() -> Work:
    model = _load("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = torch.randint(0, 40_000, (1, 16))

    def prepare() -> Round:
        cache = DynamicCache()
        model(prompt, cache=cache)
        return lambda: model(prompt[:, -1:], cache=cache)

    return Work("SmolLM2-135M, decode", model, prepare)


def _load(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def with_opscope(model: torch.nn.Module) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch, opscope.profile(model, Path(scratch, "run")):
        yield Path(scratch, "run")


def with_torch_profiler(model: torch.nn.Module) -> torch.profiler.profile:
    cpu = torch.profiler.ProfilerActivity.CPU
    return torch.profiler.profile(activities=[cpu], record_shapes=True)


TOOLS: dict[str, Tool] = {
    "control: no tool": lambda model: contextlib.nullcontext(),
    "an empty dispatch mode": lambda model: EmptyMode(),
    "opscope.profile": with_opscope,
    "torch.profiler, with shapes": with_torch_profiler,
}
