"""Gives the reference llama.cpp's weights, whose rounding has been judged already.

What is left of an op's own error is then that of its arithmetic, which is far smaller.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from opscope.ops.unit import Unit
from opscope.values.diff.llama_cpp import is_llama_cpp
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairs import Match
from opscope.values.diff.side import Side


@contextlib.contextmanager
def candidates_weights(
    units: Sequence[Unit], matches: Sequence[Match], candidate: Side
) -> Iterator[list[nn.Parameter]]:
    """Modules get new parameters, since a GGUF file may store tied weights in two formats."""
    modules = {unit.path: unit.module() for unit in units}
    differing = {
        full_name(pair.reference): pair
        for match in matches
        if is_llama_cpp(match.candidates[0])
        for pair in match.pairs
        if pair.reference.role == "parameter" and pair.error
    }
    lent = []
    with contextlib.ExitStack() as stack:
        for name, pair in differing.items():
            path, _, attribute = name.rpartition(".")
            own = getattr(modules.get(path), attribute, None)
            values = pair.candidate_values(candidate)
            if isinstance(own, nn.Parameter) and values is not None and values.shape == own.shape:
                lent.append(nn.Parameter(torch.from_numpy(values).to(own), own.requires_grad))
                stack.callback(setattr, modules[path], attribute, own)
                setattr(modules[path], attribute, lent[-1])
        yield lent
