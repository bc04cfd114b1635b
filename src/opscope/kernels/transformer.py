"""A whole Transformer block as one native call. Every tensor is checked here before it crosses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opscope.kernels import _native
from opscope.torch_private.memory import read_only_address

# The orders of these match the enums in native/fused/ and native/int8/linear.h.
Role = Literal["query", "key", "value", "output", "gate", "up", "down"]
ROLES: tuple[Role, ...] = get_args(Role)
PROJECTIONS = ROLES[:3]
STEPS = (*ROLES, "attention", "attention_norm", "mlp_norm")
NORM_KINDS = (None, "layer", "rms")
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu"]
STAMP = np.dtype(
    [(n, np.int64) for n in ("start_ns", "sync_ns", "end_ns", "inner_wait_ns", "inner_barriers")]
)

ISAS = ("avx512", "avx2")
still_hold = _native.fused.still_hold

# Waking a second thread costs about as much as this many multiplications.
_LEAST_SHARED_WORK = 1 << 19
_NO_MASK, _NO_ROTATION, _NO_CACHE = (0,) * 6, (0,) * 4, (0,) * 4


class UnfitError(ValueError):
    """A tensor is not one that the native block can take. Nothing has been run."""


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    scale: float
    # Lets VNNI take long, unmasked attention in 16-bit integers, which keep about 12 bits.
    may_narrow: bool = False


class Linear(NamedTuple):
    handle: object
    inputs: int
    outputs: int


class Norm(NamedTuple):
    kind: str
    eps: float
    weight_offset: float
    weight: Tensor | None
    bias: Tensor | None


class Room:
    """Memory for the keys and the values of `capacity` tokens, as [batch, head, token, channel]."""

    __slots__ = ("capacity", "keys", "layout", "values")

    def __init__(self, batch: int, heads: Heads, capacity: int) -> None:
        shape = batch, heads.keys, capacity, heads.size
        self.keys, self.values = (
            torch.empty(shape, dtype=torch.float32, device="cpu") for _ in "kv"
        )
        self.capacity, self.layout = capacity, (batch, heads.keys, heads.size)


@dataclass
class Handout:
    """Asks a call for more than its result, which that leaves the same to the bit."""

    wants_values: bool
    wants_times: bool
    # What each linear took and gave, as [batch, token, channel].
    inputs: dict[Role, Tensor] = field(default_factory=dict)
    outputs: dict[Role, Tensor] = field(default_factory=dict)
    # A row for each thread that ran, and a column for each of STEPS.
    stamps: NDArray[np.void] = field(default_factory=lambda: np.zeros((0, len(STEPS)), STAMP))
    sizes: tuple[int, int, int] = 0, 0, 0  # the batch, its new tokens, and all its keys


class NativeBlock:
    """It reads the norms' weights and the factors where they lie, and so follows edits to them."""

    def __init__(
        self,
        isa: str,
        linears: Mapping[Role, Linear],
        heads: Heads,
        activation: Activation,
        norms_first: bool,
        norms: Sequence[Norm | None],
        factors: Sequence[Tensor | None],
    ) -> None:
        """`norms` are the attention's, the MLP's, the queries' and the keys'."""
        self.linears, self.heads, self.width = dict(linears), heads, linears["query"].inputs
        self._products = sum(linear.inputs * linear.outputs for linear in linears.values())
        self._borrowed: list[Tensor] = []
        sizes = self.width, self.width, heads.size, heads.size
        self._handle = _native.fused.assemble(
            isa,
            tuple(linears[role].handle if role in linears else None for role in ROLES),
            heads,
            get_args(Activation).index(activation),
            norms_first,
            tuple(self._norm(norm, size) for norm, size in zip(norms, sizes, strict=True)),
            tuple(self._borrow(vector, self.width) for vector in factors),
        )

    def run(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        rotation: Sequence[Tensor] | None = None,
        room: Room | None = None,
        past: int = 0,
        handout: Handout | None = None,
    ) -> tuple[Tensor, bool]:
        """Return the block's output, and whether some query could see no key.

        Args:
            x: [batch, token, channel].
            mask: Broadcasts to [batch, head, query, key]. True shows a key; a float is added.
            is_causal: Whether keys after a query's own are hidden as well.
            rotation: Cosines and sines, as [batch or 1, token, channel].
            room: Holds the keys and values of `past` tokens, and is given those of `x`.
        """
        shape = x.shape
        if len(shape) != 3 or shape[2] != self.width or 0 in shape or not is_plain(x):
            raise UnfitError("the input is not float32 [batch, token, channel] on the CPU")
        batch, tokens, _ = shape
        heads, cache = self.heads, _NO_CACHE
        if room is not None:
            fits = 0 <= past <= room.capacity - tokens
            if not fits or room.layout != (batch, heads.keys, heads.size):
                raise UnfitError("the cache has another shape")
            cache = room.keys.data_ptr(), room.values.data_ptr(), past, room.capacity
        if rotation is not None:
            rotation = [angles.contiguous() for angles in rotation]
        x = x.contiguous()
        out = torch.empty_like(x)
        is_shared = batch * tokens * self._products >= _LEAST_SHARED_WORK
        threads = torch.get_num_threads() if is_shared else 1
        met_blind_query = _native.fused.run(
            self._handle,
            x.data_ptr(),
            out.data_ptr(),
            batch,
            tokens,
            _NO_MASK
            if mask is None
            else _mask(mask, (batch, heads.queries, tokens, cache[2] + tokens)),
            is_causal,
            _NO_ROTATION if rotation is None else _rotation(rotation, batch, tokens, heads.size),
            cache,
            threads,
            *(() if handout is None else self._make_room_in(handout, x, threads)),
        )
        if handout is not None:
            handout.sizes = batch, tokens, cache[2] + tokens
            handout.stamps = _one_step_at_a_time(handout.stamps)
        return out, met_blind_query

    def _make_room_in(
        self, handout: Handout, x: Tensor, threads: int
    ) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        for role, linear in self.linears.items() if handout.wants_values else ():
            handout.inputs[role] = x.new_empty(*x.shape[:2], linear.inputs)
            handout.outputs[role] = x.new_empty(*x.shape[:2], linear.outputs)
        if handout.wants_times:
            handout.stamps = np.zeros((threads, len(STEPS)), STAMP)
        inputs, outputs = (
            tuple(tensors[role].data_ptr() if role in tensors else 0 for role in ROLES)
            for tensors in (handout.inputs, handout.outputs)
        )
        return handout.stamps.ctypes.data if handout.wants_times else 0, inputs, outputs

    def _norm(self, norm: Norm | None, size: int) -> tuple[int, float, float, int, int]:
        if norm is None:
            return 0, 0.0, 0.0, 0, 0
        weight, bias = self._borrow(norm.weight, size), self._borrow(norm.bias, size)
        return NORM_KINDS.index(norm.kind), norm.eps, norm.weight_offset, weight, bias

    def _borrow(self, vector: Tensor | None, size: int) -> int:
        if vector is None:
            return 0
        # Its owner may be given other memory, so this one is kept alive here.
        vector = vector.detach()
        if not is_plain(vector) or vector.shape != (size,) or not vector.is_contiguous():
            raise UnfitError(f"a norm's or a scale's parameter is not {size} float32s on the CPU")
        self._borrowed.append(vector)
        return read_only_address(vector)


def _one_step_at_a_time(stamps: NDArray[np.void]) -> NDArray[np.void]:
    """Drop threads that never ran. A step ends for all when the first is released from it."""
    stamps = stamps[stamps["start_ns"][:, 0] > 0]
    if len(stamps) > 1:
        stamps["end_ns"] = stamps["end_ns"].min(0)
    return stamps


def is_plain(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_neg()
    )


def _mask(mask: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    is_additive, sizes = mask.dtype is not torch.bool, mask.shape
    if (
        not is_plain(mask, torch.float32 if is_additive else torch.bool)
        or len(sizes) != 4
        or sizes[3] != shape[3]
        or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True))
    ):
        raise UnfitError("the mask does not broadcast to [batch, head, query, key]")
    strides = (step if size > 1 else 0 for size, step in zip(sizes, mask.stride(), strict=True))
    return mask.data_ptr(), is_additive, *strides


def _rotation(rotation: Sequence[Tensor], batch: int, tokens: int, most: int) -> tuple[int, ...]:
    cos, sin = rotation
    shape = cos.shape
    if len(shape) == 3 and shape == sin.shape and is_plain(cos) and is_plain(sin):
        batches, length, size = shape
        if batches in (1, batch) and length == tokens and 0 < size <= most and size % 2 == 0:
            return cos.data_ptr(), sin.data_ptr(), size, tokens * size if batches > 1 else 0
    raise UnfitError("the rotary angles are not float32 [batch, token, channel]")
