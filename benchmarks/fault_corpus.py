"""Seeded faults and clean pairs. Faults are measured with plain hooks, not by a tool under test."""

import contextlib
import copy
import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import fault_models
import torch
from fault_recipes import RECIPES, Recipe, patched
from torch import nn

THRESHOLD = 0.02  # The least that a fault moves its module's output, in relative L2 and in fp32.
SLIGHT = (0.0202, 0.025)  # What the slight faults are tuned to move it by.
FAULT_DTYPES = ("float32", "bfloat16")
PLACES_TRIED = 16
TUNING_STEPS = 8


@dataclass(frozen=True)
class Case:
    """A candidate, to be compared with the same model in fp32, with sdpa, on one thread."""

    model: str
    name: str
    kind: str = "clean"
    dtype: str = "float32"
    attention: str = "sdpa"
    threads: int = 1
    culprit: str | None = None
    strength: float = 0.0
    shift: float = 0.0

    @property
    def clean(self) -> bool:
        return self.culprit is None


class Bench:
    """One model's reference and candidates, each loaded once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reference = fault_models.load(name)
        self.load = functools.cache(functools.partial(fault_models.load, name))

    def run(self, model: nn.Module, threads: int = 1) -> Any:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return fault_models.run(self.name, model)
        finally:
            torch.set_num_threads(before)

    @contextlib.contextmanager
    def candidate(self, case: Case) -> Iterator[nn.Module]:
        """New modules around the loaded weights: msprobe never removes its forward wrappers."""
        loaded = self.load(case.dtype, case.attention)
        model = copy.deepcopy(loaded, {id(weight): weight for weight in loaded.parameters()})
        module = model.get_submodule(case.culprit or "")
        changes = {} if case.clean else RECIPES[case.name].change(module, case.strength)
        with patched(module, changes):
            yield model


def clean_pairs(model: str) -> list[Case]:
    return [
        Case(model, "bf16", dtype="bfloat16"),
        Case(model, "fp16", dtype="float16"),
        Case(model, "eager attention", attention="eager"),
        Case(model, "eager attention in bf16", dtype="bfloat16", attention="eager"),
        Case(model, "2 threads", threads=2),
    ]


def draw_faults(bench: Bench, seed: int, kinds: Collection[str]) -> list[Case]:
    """One fault for each recipe that can move some module enough, in each of FAULT_DTYPES."""
    model = bench.load("float32", "sdpa")
    clean = outputs_of(bench, model)
    cases = []
    for recipe in RECIPES.values():
        if recipe.kind not in kinds:
            continue
        # A stream for each recipe, so that a subset holds the same faults as the whole corpus.
        chance = random.Random(f"{seed} {bench.name} {recipe.name}")
        places = [path for path in clean if can_take(recipe, model, path, clean[path])]
        for path in chance.sample(places, min(PLACES_TRIED, len(places))):
            measure = functools.partial(shift_of, bench, model, recipe, path, clean[path][0])
            strength = recipe.strength
            if recipe.slight:
                strength = tune(measure, strength, chance.uniform(*SLIGHT))
            shift = measure(strength)
            if shift >= THRESHOLD:
                fault = {"culprit": path, "strength": strength, "shift": shift}
                cases += [
                    Case(bench.name, recipe.name, recipe.kind, dtype, **fault)
                    for dtype in FAULT_DTYPES
                ]
                break
    return cases


def can_take(recipe: Recipe, model: nn.Module, path: str, outputs: list[torch.Tensor]) -> bool:
    """A module that runs twice, or shares its weight, would have no one right culprit."""
    module = model.get_submodule(path)
    if len(outputs) != 1 or not recipe.fits(module):
        return False
    if recipe.kind == "output":
        return not returns_record(module)
    return module is not model.get_output_embeddings()


def returns_record(module: nn.Module) -> bool:
    """Whole models and stacks return a ModelOutput, which is not one output to be scaled."""
    return type(module).__name__.endswith(("Model", "Stack", "Encoder"))


def first_tensor(output: Any) -> torch.Tensor:
    return (output if isinstance(output, torch.Tensor) else output[0]).clone()


def outputs_of(bench: Bench, model: nn.Module) -> dict[str, list[torch.Tensor]]:
    outputs = defaultdict(list)

    def keep(path: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs[path].append(first_tensor(output))

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if path:
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, path)))
        bench.run(model)
    return dict(outputs)


class Reached(Exception):
    """Carries a module's output out of a forward, the rest of which is not needed."""


def shift_of(
    bench: Bench, model: nn.Module, recipe: Recipe, path: str, clean: torch.Tensor, strength: float
) -> float:
    def stop(module: nn.Module, args: Any, output: Any) -> None:
        raise Reached(first_tensor(output))

    module = model.get_submodule(path)
    try:
        with patched(module, recipe.change(module, strength)), module.register_forward_hook(stop):
            bench.run(model)
    except Reached as reached:
        shift = float((reached.args[0].double() - clean).norm() / clean.double().norm())
        return shift if math.isfinite(shift) else math.inf
    raise ValueError(f"{path} did not run with the fault {recipe.name!r}")


def tune(measure: Callable[[float], float], strength: float, target: float) -> float:
    """A small fault's shift is nearly proportional to its strength, so this soon settles."""
    for _ in range(TUNING_STEPS):
        shift = measure(strength)
        if not shift or math.isclose(shift, target, rel_tol=0.005):
            break
        strength *= target / shift
    return strength
