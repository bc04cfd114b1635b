"""A description joined to a block's present modules: it serves the calls that it can."""

import contextlib
from typing import Any

import torch
from torch import nn

from opscope.int8.fused.convention import Call, Convention, Form, form_of, joint_mask
from opscope.int8.fused.description import Description, Norm, UnfusableError
from opscope.int8.fused.formulas import norm_parameters
from opscope.int8.fused.kv_cache import Extension
from opscope.int8.fused.parts import is_norm, linear_sizes, opened
from opscope.int8.fused.probing import MOST_QUERIES, learn_convention
from opscope.int8.fused.recognising import check_length, may_hide_window
from opscope.int8.linear import native_handle
from opscope.kernels import transformer
from opscope.kernels.isa import chosen_isa
from opscope.kernels.transformer import Handout, NativeBlock, UnfitError
from opscope.ops.op import Args, Kwargs
from opscope.torch_private.dispatcher import unobserved

# An argument that counts tokens makes a new form of every call.
_MOST_FORMS = 32


class Binding:
    def __init__(self, block: nn.Module, described: Description, narrows: bool) -> None:
        self.described = described
        with unobserved():
            self.block = opened(block)
            self.native = _assemble(self.block, described, narrows)
        self._conventions: dict[Form, Convention | str] = {}
        # The most keys at which it has matched, if that needs watching, and why no more will do.
        self._matched_keys = MOST_QUERIES if may_hide_window(block) else None
        self._limit: str | None = None
        # transformers' kinds of attention read the same arguments in different ways.
        configs = (vars(module).get("config") for module in block.modules())
        self._config = next((vars(c) for c in configs if hasattr(c, "_attn_implementation")), {})

    def convention(self, args: Args, kwargs: Kwargs) -> Convention | str:
        """Return how such a call is served, or why it is not. A new form is probed first."""
        attention = self._config.get("_attn_implementation_internal")
        form = form_of((attention, *args, *kwargs.values()), kwargs)
        known = self._conventions.get(form)
        if known is None:
            if len(self._conventions) >= _MOST_FORMS:
                return "it is called in too many ways"
            try:
                with unobserved():
                    call = Call(self.block, args, kwargs)
                    x = call.values[call.x]
                    # That says nothing of the next call of this form.
                    if x.is_nested or x.shape[-1] != self.native.width:
                        return "its input is nested, or has another width"
                    known = learn_convention(self.described, self.block, call)
            except UnfusableError as reason:
                known = str(reason)
            self._conventions[form] = known
        if self._matched_keys is None or isinstance(known, str):
            return known
        return self._too_long(known, args, kwargs, self._matched_keys) or known

    def _too_long(self, known: Convention, args: Args, kwargs: Kwargs, matched: int) -> str | None:
        """Probe a length that is greater than any before."""
        described, values = self.described, (*args, *kwargs.values())
        x = values[known.x]
        keys = 0 if x.is_nested else x.shape[int(described.batch_first)]
        if known.cache is not None:
            keys += values[known.cache].get_seq_length(described.cache_layer)
        if keys <= matched:
            return None
        if self._limit is None:
            keys *= 1 if known.cache is None else 2  # A cache grows at every call.
            try:
                with unobserved():
                    check_length(described, self.block, Call(self.block, args, kwargs), keys)
                self._matched_keys = keys
            except UnfusableError as reason:
                self._limit = str(reason)
        return self._limit

    def serve(self, convention: Convention, values: Args, handout: Handout | None = None) -> Any:
        """Return the block's result, or raise UnfitError with the cache as it was."""
        described, native = self.described, self.native
        x = values[convention.x]
        if x.is_nested:
            raise UnfitError("the input is a nested tensor")
        if not described.batch_first:
            x = x.transpose(0, 1)
        batch, tokens, _ = x.shape
        extension, room, past = None, None, 0
        if convention.cache is not None and described.cache_layer is not None:
            cache = values[convention.cache]
            extension = Extension(cache, described.cache_layer, batch, tokens, native.heads)
            room, past = extension.room, extension.past
            if past and tokens > 1 and not convention.serves_continuations:
                raise UnfitError("it lines several new tokens up with the cache in its own way")
        if described.most_keys is not None and past + tokens > described.most_keys:
            raise UnfitError(f"it has more than {described.most_keys} keys")

        mask = joint_mask(convention.masks, values)
        rotation = None if convention.rotation is None else values[convention.rotation]
        out, is_blind = native.run(x, mask, convention.is_causal, rotation, room, past, handout)
        if is_blind and not convention.serves_blind_queries:
            raise UnfitError("a query may see no key")
        if extension is not None:
            extension.commit()
        if not described.batch_first:
            out = out.transpose(0, 1).contiguous()
        return out if convention.trailing is None else (out, *convention.trailing)


def check_isa() -> str:
    if (isa := chosen_isa()) not in transformer.ISAS:
        raise UnfusableError(f"native blocks need AVX2 or AVX-512, and the kernels here are {isa}")
    return isa


def check_parts(block: nn.Module, described: Description) -> None:
    """Raise UnfusableError unless the modules are of the kinds and the sizes described."""
    heads, paths = described.heads, described.linears
    sizes = {role: linear_sizes(_submodule(block, path)) for role, path in paths.items()}
    width, hidden = sizes.get("up") or (0, 0)
    queries, keys = heads.queries * heads.size, heads.keys * heads.size
    wanted = {"query": (width, queries + 2 * keys), "output": (queries, width)}
    if "key" in paths:
        wanted |= {"query": (width, queries), "key": (width, keys), "value": (width, keys)}
    wanted |= {"up": (width, hidden), "down": (hidden, width)}
    wanted |= {"gate": (width, hidden)} if "gate" in paths else {}
    if wanted.keys() != paths.keys() or heads.queries % heads.keys:
        raise UnfusableError("its linears and heads do not make up a block")
    for role, path in paths.items():
        if sizes[role] != wanted[role]:
            raise UnfusableError(f"{path} is not a linear layer of the size described")
    for norm, size in zip(described.norms, (width, width, heads.size, heads.size), strict=True):
        if norm is not None and not is_norm(norm, _submodule(block, norm.path), size):
            raise UnfusableError(f"{norm.path} is not the float32 norm described")
    parameters = dict(block.named_parameters(remove_duplicate=False))
    for path in filter(None, described.factors):
        if path not in parameters or parameters[path].shape != (width,):
            raise UnfusableError(f"{path} is not a parameter of {width} factors")


def _submodule(block: nn.Module, path: str) -> nn.Module:
    with contextlib.suppress(AttributeError):
        return block.get_submodule(path)
    raise UnfusableError(f'it has no module "{path}"')


def _assemble(block: nn.Module, described: Description, narrows: bool) -> NativeBlock:
    isa = check_isa()
    if any(not tensor.is_cpu for tensor in (*block.parameters(), *block.buffers())):
        raise UnfusableError("it is not on the CPU")
    check_parts(block, described)

    def linear(path: str) -> transformer.Linear:
        module = block.get_submodule(path)
        handle, sizes = native_handle(module), linear_sizes(module)
        if handle is None or sizes is None or module.weight.dtype != torch.float32:
            raise UnfusableError(f"{path} has no native kernel that takes float32")
        return transformer.Linear(handle, *sizes)

    def norm(described: Norm) -> transformer.Norm:
        parameters = norm_parameters(block.get_submodule(described.path))
        return transformer.Norm(described.kind, described.eps, described.weight_offset, *parameters)

    try:
        return NativeBlock(
            isa,
            {role: linear(path) for role, path in described.linears.items()},
            described.heads._replace(may_narrow=narrows),
            described.activation,
            described.norms_first,
            [None if each is None else norm(each) for each in described.norms],
            [None if path is None else block.get_parameter(path) for path in described.factors],
        )
    except UnfitError as reason:
        raise UnfusableError(str(reason)) from None
