"""The summary of native/summary.c in torch ops, for any device and without waiting for it."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from opscope.kernels.summary import SKETCH_SIZE

# As in native/block.h.
_BLOCK, _SIGN_WINDOWS, _SIGN_STEP = 512, 64, 8
# Values at a time: bounds the float64 temporaries.
_SLAB = 1 << 22
_LOW_HALF = (1 << 32) - 1


def summarise(tensor: Tensor) -> Tensor:
    """Return a SUMMARY record as int64 words on the tensor's device."""
    flat = tensor.reshape(-1)
    starts = range(0, max(flat.numel(), 1), _SLAB)
    slabs = [_summarise_slab(flat[start : start + _SLAB], start) for start in starts]
    words, lows, highs, sums = (torch.stack(parts) for parts in zip(*slabs, strict=True))

    totals = words.sum(0)
    totals[0] += _mix(totals[1])
    floats = torch.cat([lows.amin()[None], highs.amax()[None], sums.sum(0)])
    return torch.cat([totals, floats.view(torch.int64)])


def _summarise_slab(values: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count = values.numel()
    padding = -count % _BLOCK
    first_block = start // _BLOCK
    draws = _mix(
        torch.arange(first_block, first_block + (count + padding) // _BLOCK, device=values.device)
    )
    exact = values.double()
    finite = exact.isfinite()
    kept = exact.where(finite, 0)

    words = [
        _mix(draws + _hashes(values, exact, padding)).sum(),
        draws.new_full((), count),
        exact.isnan().sum(),
        exact.isposinf().sum(),
        exact.isneginf().sum(),
    ]
    # The extra value gives an empty tensor its bounds.
    low = pad(exact.where(finite, math.inf), (0, 1), value=math.inf).amin()
    high = pad(exact.where(finite, -math.inf), (0, 1), value=-math.inf).amax()
    sums = torch.stack([kept.sum(), kept.abs().sum(), kept.square().sum()])
    sketch = _sketch(pad(kept, (0, padding)).view(-1, _BLOCK), draws)
    return torch.stack(words), low, high, torch.cat([sums, sketch])


def _hashes(values: Tensor, exact: Tensor, padding: int) -> Tensor:
    keys, _ = _tables(values.device)
    rounded = exact.float() if values.element_size() == 8 else values.float()
    bits = pad(rounded, (0, padding), value=-math.inf).contiguous().view(torch.int32)
    keyed = (bits.view(-1, _BLOCK).long() + keys) & _LOW_HALF
    hashes = (keyed[:, ::2] * keyed[:, 1::2]).sum(1)
    if values.dtype not in (torch.float64, torch.int64, torch.int32):
        return hashes

    lost = (rounded != exact) & ~exact.isnan()
    exact_bits = exact.contiguous().view(torch.int64)
    if values.dtype == torch.int64:
        huge = exact.abs() >= 2**53
        lost, exact_bits = lost | huge, values.where(huge, exact_bits)
    blocks = pad(exact_bits, (0, padding)).view(-1, _BLOCK)
    terms = _mix(blocks + _mix(torch.arange(_BLOCK, device=values.device)))
    return hashes + (terms * pad(lost, (0, padding)).view(-1, _BLOCK)).sum(1)


def _sketch(blocks: Tensor, draws: Tensor) -> Tensor:
    _, sign_windows = _tables(blocks.device)
    signed = blocks * sign_windows[draws % _SIGN_WINDOWS]
    lanes = signed.view(-1, _BLOCK // SKETCH_SIZE, SKETCH_SIZE).sum(1) * _signs(draws)[:, None]
    buckets = torch.arange(SKETCH_SIZE, device=blocks.device)
    return lanes.gather(1, (buckets - (draws >> 8)[:, None]) % SKETCH_SIZE).sum(0)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    noise = _mix(torch.arange(_BLOCK + _SIGN_WINDOWS * _SIGN_STEP, device=device))
    return noise[:_BLOCK] & _LOW_HALF, _signs(noise).unfold(0, _BLOCK, _SIGN_STEP)


def _signs(noise: Tensor) -> Tensor:
    return 1 - 2 * (noise < 0).double()


def _mix(x: Tensor) -> Tensor:
    """SplitMix64 on int64, whose arithmetic wraps as uint64's does."""

    def folded(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & ((1 << (64 - bits)) - 1))

    x = x + (0x9E3779B97F4A7C15 - 2**64)
    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = folded(x, 27) * (0x94D049BB133111EB - 2**64)
    return folded(x, 31)
