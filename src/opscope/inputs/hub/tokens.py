"""Text as a model's token tensors."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.loaded import Batch
from opscope.inputs.hub.needs import (
    TokenLimits,
    decoder_limits,
    decoder_start,
    input_limits,
    setting,
)
from opscope.inputs.hub.processors import Processors
from opscope.inputs.hub.row import Row
from opscope.inputs.hub.samples import SENTENCE, sample_ids
from opscope.messages import say

# For a model that has no vocabulary because it reads characters.
_ASCII = 128


class TextEncoder:
    def __init__(self, model: PreTrainedModel, processors: Processors, new_tokens: int) -> None:
        self._model = model
        self._processors = processors
        self._limits = input_limits(model)
        # A decoder's new tokens share the prompt's positions.
        self._reserved = 0 if model.config.is_encoder_decoder else new_tokens
        self._told_of_cut = False

    def encode(self, row: Row) -> Batch:
        if row.input_ids:
            _check_ids(row.place, row.input_ids, self._limits)
            return self._from_ids(list(row.input_ids[: self._fit(row, len(row.input_ids))]))
        if not row.texts:
            return self._sample()
        tokenizer = self._processors.tokenizer_for(row.place)
        length = len(tokenizer(*row.texts)["input_ids"])
        if length == 0:
            raise InputError(f"{row.place}: {row.texts[0]!r} makes no tokens; remove the row")
        batch = self._tokenize(row.texts, self._fit(row, length))
        _check_ids(row.place, batch["input_ids"][0].tolist(), self._limits)
        return batch

    def check_tensor(self, place: str, input_ids: torch.Tensor) -> None:
        if input_ids.dtype != torch.int64:
            raise InputError(f'{place}: "input_ids" is {input_ids.dtype}; save it as integers')
        _check_ids(place, [int(input_ids.min()), int(input_ids.max())], self._limits)
        length = input_ids.shape[-1]
        # Not cut here: the other tensors would have to follow, along axes that we do not know.
        if self._limits.positions is not None and (room := self._room(length)) < length:
            raise InputError(
                f'{place}: "input_ids" has {length:,} tokens a row, but the model has room for '
                f"{room:,}; save shorter rows"
            )

    def decoder_ids(self, input_ids: torch.Tensor | None) -> torch.Tensor:
        """The start token and some text, since one token alone would leave attention trivial."""
        limits = decoder_limits(self._model.config)
        start = decoder_start(self._model)
        if input_ids is None:
            ids = self._sentence_ids(limits) or self._made_up_ids(limits)
            input_ids = torch.tensor([ids[1:] if ids[0] == start else ids])
        shifted = input_ids.roll(1, dims=-1)
        shifted[..., 0] = start
        # The decoder's vocabulary may be smaller than the encoder's.
        return shifted[..., : limits.positions] % (limits.vocabulary or _ASCII)

    def _sample(self) -> Batch:
        if ids := self._sentence_ids(self._limits):
            return self._tokenize((SENTENCE,), self._room(len(ids)))
        ids = self._made_up_ids(self._limits)
        ids = ids[: self._room(len(ids))]
        end = setting(self._limits.configs, "eos_token_id")
        # The classification heads of encoder-decoders read the state at the end token.
        if self._model.config.is_encoder_decoder and end in range(self._limits.vocabulary or 0):
            ids[-1] = end
        return self._from_ids(ids)

    def _sentence_ids(self, limits: TokenLimits) -> list[int]:
        """Empty if there is no tokenizer, or one too large for a shrunken model."""
        tokenizer = self._processors.tokenizer
        ids: list[int] = [] if tokenizer is None else tokenizer(SENTENCE)["input_ids"]
        return [] if limits.vocabulary and max(ids, default=0) >= limits.vocabulary else ids

    def _made_up_ids(self, limits: TokenLimits) -> list[int]:
        special = {
            value
            for config in limits.configs
            for key, value in vars(config).items()
            if key.endswith(("token_id", "token_index")) and isinstance(value, int)
        }
        return sample_ids(limits.vocabulary or _ASCII, special)

    def _tokenize(self, texts: tuple[str, ...], length: int) -> Batch:
        tokenizer = self._processors.tokenizer
        encoded = tokenizer(*texts, truncation=True, max_length=length, return_tensors="pt")
        # A tokenizer keeps its special tokens even where they alone exceed the length.
        return {name: value[:, :length] for name, value in encoded.items()}

    def _from_ids(self, ids: list[int]) -> Batch:
        input_ids = torch.tensor([ids])
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def _room(self, length: int) -> int:
        if self._limits.positions is not None:
            return max(1, min(length, self._limits.positions - self._reserved))
        # With relative positions, only the tokenizer knows the length that was trained on.
        return min(length, getattr(self._processors.tokenizer, "model_max_length", length))

    def _fit(self, row: Row, length: int) -> int:
        room = self._room(length)
        if room < length and not self._told_of_cut:
            self._told_of_cut = True
            say(
                f"{row.place}: {length:,} tokens cut to the {room:,} that the model has room for; "
                "other long rows are cut too"
            )
        return room


def _check_ids(place: str, ids: Sequence[int], limits: TokenLimits) -> None:
    for token in (min(ids), max(ids)):
        if limits.vocabulary and token not in range(limits.vocabulary):
            raise InputError(
                f"{place}: token {token} is outside the model's vocabulary of 0 to "
                f"{limits.vocabulary - 1}; use the tokenizer that belongs to this model"
            )
