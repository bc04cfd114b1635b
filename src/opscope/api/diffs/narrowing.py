"""Opens up a compiled module, so that a fault in it can be traced to one of its parts."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from opscope.api.diffs.contestant import Contestant
from opscope.ops.identity import path_name
from opscope.ops.tree import wrapper_chain
from opscope.torch_private.compiler import compiler_of, compiling_each_afresh, set_compiler
from opscope.torch_private.modules import children_of, has_forward
from opscope.values.diff.outcome import Outcome

_Compiler = Callable[[Any], Any]


def narrowed(
    outcome: Outcome, candidate: Contestant, judge: Callable[[Contestant], Outcome]
) -> Outcome:
    """Go on opening the culprit for as long as it is compiled and the fault stays."""
    while outcome.verdict == "fault" and outcome.finding:
        path = outcome.finding.candidate_path
        opened = None if path is None else opened_at(candidate.model, path)
        if opened is None:
            break
        candidate = candidate.with_model(opened)
        with compiling_each_afresh():
            narrower = judge(candidate)
        parts = "the parts of " + (f'"{path_name(path)}"' if path else "the model")
        if narrower.verdict != "fault":
            notice = f"the fault is gone when {parts} are compiled one by one"
            return replace(outcome, notices=[notice, *outcome.notices])
        notices = [text for text in narrower.notices if "runs compiled" not in text]
        outcome = replace(
            narrower, notices=[f"narrowed down by compiling {parts} one by one", *notices]
        )
    return outcome


def opened_at(model: nn.Module, path: str) -> nn.Module | None:
    """Return a model in which the parts of `path` are compiled, each alone, and itself is not.

    It shares the given model's tensors, and leaves that as it is. None means that there is no
    compiled module with parts at `path`.
    """
    *wrappers, module = wrapper_chain(model)
    name, _, rest = path.partition(".")
    if not path:
        compiler = next(filter(None, map(compiler_of, [*wrappers, module])), None)
        return _opened(module, compiler) if compiler and children_of(module) else None
    child = children_of(module).get(name)
    opened = None if child is None else opened_at(child, rest)
    if opened is None:
        return None
    holder = _twin(module)
    children_of(holder)[name] = opened
    return holder


def _opened(module: nn.Module, compiler: _Compiler) -> nn.Module:
    twin = _twin(module)
    set_compiler(twin, None)
    for name, child in children_of(module).items():
        if child is not None and has_forward(child):
            part = children_of(twin)[name] = _twin(child)
            set_compiler(part, compiler)
        elif child is not None:  # A list of layers.
            children_of(twin)[name] = _opened(child, compiler)
    return twin


def _twin(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    state = vars(twin)
    children = children_of(module)
    state |= {name: dict(children) for name, value in state.items() if value is children}
    return twin
