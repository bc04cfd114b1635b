"""Finds a model's Transformer blocks, and fuses each that the native block is seen to match."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from opscope.inputs.calling import Inputs, as_arguments, spare_copy
from opscope.int8.fused.binding import Binding
from opscope.int8.fused.convention import Call
from opscope.int8.fused.description import Description, UnfusableError
from opscope.int8.fused.formulas import agree
from opscope.int8.fused.forward import FusedForward
from opscope.int8.fused.parts import linear_sizes, may_be_norm, opened
from opscope.int8.fused.recognising import recognise
from opscope.int8.fused.replaying import Replay, hidden_states, spare_arguments
from opscope.kernels.transformer import Handout, UnfitError
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.dispatcher import unobserved

_SAMPLES_USED = 2
# From a joint projection and a plain MLP, to a decoder's two attentions and a gated one.
_LINEARS_IN_BLOCK = range(4, 13)
# Real scores can be large enough to magnify float32's noise. Quantisation adds nothing here.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class BlockReport:
    path: str
    fused: bool
    reason: str | None = None  # why the block's modules run one by one


def fuse(model: nn.Module, original: nn.Module, samples: Iterable[Inputs]) -> list[BlockReport]:
    """Fuse the blocks of `model`, which is `original` with linears swapped, in place."""
    unfuse(model)
    candidates = {path: module for path, module in model.named_modules() if _may_be_block(module)}
    found: dict[str, Description | str] = {}

    def examine(path: str, block: nn.Module, args: Args, kwargs: Kwargs) -> None:
        known = found.get(path)
        try:
            with unobserved():
                if not isinstance(known, str):
                    found[path] = known = known or _describe(block, args, kwargs)
                    _check(known, block, original.get_submodule(path), args, kwargs)
        except (UnfusableError, UnfitError) as reason:
            found[path] = str(reason)
        except Exception as error:  # The block's own code may raise anything on a probe.
            found[path] = f"examining it raised {error!r}"

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, block in candidates.items():
            hook = block.register_forward_pre_hook(partial(examine, path), with_kwargs=True)
            hooks.callback(hook.remove)
        for sample in itertools.islice(samples, _SAMPLES_USED) if candidates else ():
            args, kwargs = spare_copy(arguments := as_arguments(sample)) or arguments
            model(*args, **kwargs)

    reports = []
    for path in _blocks_among(model, candidates, found):
        outcome = found.get(path, "the calibration input does not reach it")
        if isinstance(outcome, str):
            reports.append(BlockReport(path, False, outcome))
        else:
            reports.append(attach(path, candidates[path], outcome))
    return reports


def attach(path: str, block: nn.Module, described: Description) -> BlockReport:
    vars(block)["forward"] = forward = FusedForward(block, described)
    return _report(path, forward)


def unfuse(model: nn.Module) -> None:
    for _, forward in list(fused_forwards(model)):
        del vars(forward.block)["forward"]


def report(model: nn.Module) -> list[BlockReport]:
    """Say how the blocks that have a description stand now."""
    return list(itertools.starmap(_report, fused_forwards(model)))


def fused_forwards(model: nn.Module) -> Iterator[tuple[str, FusedForward]]:
    for path, module in model.named_modules():
        if isinstance(forward := vars(module).get("forward"), FusedForward):
            yield path, forward


def _report(path: str, forward: FusedForward) -> BlockReport:
    binding = forward.state().binding
    return (
        BlockReport(path, False, binding) if isinstance(binding, str) else BlockReport(path, True)
    )


def _may_be_block(module: nn.Module) -> bool:
    inner = list(module.modules())
    # An nn.MultiheadAttention shows one of its four.
    linears = sum(3 if type(m) is nn.MultiheadAttention else bool(linear_sizes(m)) for m in inner)
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return linears in _LINEARS_IN_BLOCK and any(map(may_be_norm, inner)) and not is_list


def _blocks_among(
    model: nn.Module, candidates: Iterable[str], found: dict[str, Description | str]
) -> list[str]:
    """Of nested ones, keep the one that matched, else the one in a stack, else the inner."""

    def rank(path: str) -> tuple[bool, bool, int]:
        holder = model.get_submodule(path.rpartition(".")[0])
        is_stacked = isinstance(holder, nn.ModuleList | nn.Sequential)
        return isinstance(found.get(path), Description), is_stacked, len(path)

    def holds(outer: str, inner: str) -> bool:
        return not outer or inner.startswith(f"{outer}.")

    paths, kept = list(candidates), set[str]()
    for path in sorted(paths, key=rank, reverse=True):
        if not any(holds(path, other) or holds(other, path) for other in kept):
            kept.add(path)
    return [path for path in paths if path in kept]


def _describe(block: nn.Module, args: Args, kwargs: Kwargs) -> Description:
    if "forward" in vars(block):
        raise UnfusableError("its forward has been replaced")
    if any(module.training for module in block.modules()):
        raise UnfusableError("it is in training mode")
    view = opened(block)
    return recognise(view, Call(view, args, kwargs))


def _check(
    described: Description, block: nn.Module, original: nn.Module, args: Args, kwargs: Kwargs
) -> None:
    """Run the native block on a real input, and hold each of its steps against the original's."""
    binding = Binding(block, described, narrows=False)
    convention = binding.convention(args, kwargs)
    if isinstance(convention, str):
        raise UnfusableError(convention)
    ours, theirs = (spare_arguments(convention, args, kwargs) for _ in range(2))
    handout = Handout(wants_values=True, wants_times=False)
    result = binding.serve(convention, (*ours[0], *ours[1].values()), handout)
    if hidden_states(result).isfinite().all():
        _Checking(described, handout, result).run(opened(original), *theirs)


class _Checking(Replay):
    def meet(self, path: str, computed: Tensor, native: Tensor) -> None:
        if not agree(native, computed, _TOLERANCE):
            place = f"the input of {path}" if path else "its output"
            raise UnfusableError(f"on the calibration input, {place} is not the original's")
