"""Gives the reference llama.cpp's weights, whose rounding has been judged already.

What is left of an op's own error is then that of its arithmetic, which is far smaller.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from opscope.ops.unit import Unit
from opscope.values.diff.llama_cpp import bits_of, is_llama_cpp, quantised_as
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairs import Match
from opscope.values.diff.side import Side

_BLOCK = 32


@contextlib.contextmanager
def candidates_weights(
    units: Sequence[Unit], matches: Sequence[Match], candidate: Side, sample: int | None
) -> Iterator[list[nn.Parameter]]:
    """Modules get new parameters, since a GGUF file may store tied weights in two formats.

    Where its values were not stored, each noisy `sample` quantises a weight afresh.
    """
    modules = {unit.path: unit.module() for unit in units}
    differing = {
        full_name(pair.reference): pair
        for match in matches
        if is_llama_cpp(match.candidates[0])
        for pair in match.pairs
        if pair.reference.role == "parameter" and pair.error
    }
    lent, generator = [], torch.Generator().manual_seed(sample or 0)
    with contextlib.ExitStack() as stack:
        for name, pair in differing.items():
            path, _, attribute = name.rpartition(".")
            own = getattr(modules.get(path), attribute, None)
            values = pair.candidate_values(candidate)
            if not isinstance(own, nn.Parameter) or own.shape != pair.shape:
                continue
            if values is not None:
                weight = torch.from_numpy(values)
            elif sample is not None and (kind := quantised_as(pair.candidate)):
                weight = _quantised(own.detach(), bits_of(kind), generator)
            else:
                continue
            lent.append(nn.Parameter(weight.to(own), own.requires_grad))
            stack.callback(setattr, modules[path], attribute, own)
            setattr(modules[path], attribute, lent[-1])
        yield lent


def _quantised(weight: Tensor, bits: int, generator: torch.Generator) -> Tensor:
    """Add the error of rounding each block to the nearest of its levels."""
    blocks = weight.float().reshape(-1, math.gcd(weight.shape[-1], _BLOCK))
    step = blocks.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)
    noise = torch.empty(blocks.shape).uniform_(-0.5, 0.5, generator=generator)
    return torch.addcmul(blocks, step, noise.to(blocks)).view(weight.shape)
