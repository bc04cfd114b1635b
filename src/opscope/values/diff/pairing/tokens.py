"""Where a round's tokens are: which slots of its batch are real, and how far into a sequence."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opscope.values.diff.rows import StoredRound, StoredTensor
from opscope.values.diff.side import Side

# An encoder-decoder has two streams of tokens, told apart by the prefix of their arguments.
MAIN, DECODER = "", "decoder_"


@dataclass(frozen=True)
class Stream:
    # By batch row and slot: the token's number within its sequence, or -1 for padding.
    positions: NDArray[np.int64]
    ids: NDArray[np.int64] | None

    def ids_of(self, row: int) -> tuple[int, ...]:
        return () if self.ids is None else tuple(self.ids[row][self.positions[row] >= 0].tolist())

    def lengths(self) -> NDArray[np.int64]:
        lengths: NDArray[np.int64] = self.positions.max(axis=1, initial=-1) + 1
        return lengths


Streams = dict[str, Stream]


def token_rows(round: StoredRound) -> dict[str, tuple[StoredTensor, StoredTensor | None]]:
    """Find each stream's input and its padding mask, among the model's arguments."""
    inputs = [row for op in round.outermost() for row in op.tensors if row.role == "input"]
    named = {row.argument or "": row for row in reversed(inputs) if len(row.shape or ()) >= 2}
    found = {}
    for stream in (MAIN, DECODER):
        mask = named.get(f"{stream}attention_mask")
        tokens = named.get(f"{stream}input_ids") or named.get(f"{stream}inputs_embeds")
        if stream == MAIN:
            masks = (row for key, row in named.items() if key == "mask" or _is_inverted(row))
            mask = mask or next(masks, None)
            first = next(
                (row for row in inputs if row.argument is None or "." not in row.argument), None
            )
            if first is not None and len(first.shape or ()) == (3 if first.is_float else 2):
                tokens = tokens or (None if (first.argument or "").startswith(DECODER) else first)
            tokens = tokens or (mask if f"{DECODER}input_ids" in named else None)
        if tokens is not None:
            found[stream] = tokens, mask if mask and _covers(mask, tokens) else None
    return found


def _covers(mask: StoredTensor, tokens: StoredTensor) -> bool:
    ours, theirs = mask.shape or (), tokens.shape or ()
    return len(ours) == 2 and ours[0] == theirs[0] and ours[1] >= theirs[1]


def _is_inverted(mask: StoredTensor) -> bool:
    return (mask.argument or "").endswith("padding_mask")  # as in nn.Transformer


def has_padding(mask: StoredTensor | None) -> bool:
    if mask is None or mask.min is None:
        return False
    return bool(mask.l2_norm or mask.inf_count) if _is_inverted(mask) else mask.min == 0


def read_streams(side: Side, round: StoredRound, before: Streams | None) -> Streams | None:
    """`before` is the round that this one continues. None means that padding hides the answer."""
    streams = {}
    rows = token_rows(round)
    for name, (tokens, mask) in rows.items():
        batch, length = (tokens.shape or ())[:2]
        is_real = np.ones((batch, length), bool)
        if mask is not None:
            values = side.values(mask) if has_padding(mask) else np.ones(mask.shape or (), bool)
            if values is None:
                return None
            is_real = values == 0 if _is_inverted(mask) and has_padding(mask) else values != 0
        positions = np.where(is_real, np.cumsum(is_real, axis=1) - 1, -1)
        # A mask that is longer than the input has counted the cached tokens already.
        earlier = before.get(name) if before and is_real.shape[1] == length else None
        if earlier and len(earlier.positions) == batch and (name == DECODER or DECODER not in rows):
            positions = np.where(is_real, positions + earlier.lengths()[:, None], -1)
        ids = None if tokens.is_float or tokens is mask else side.values(tokens)
        streams[name] = Stream(positions[:, positions.shape[1] - length :], ids)
    return streams
