"""Rows as the keyword arguments of one model."""

import torch
from transformers import BatchFeature, PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.images import ImageEncoder, picture_of
from opscope.inputs.hub.loaded import Batch
from opscope.inputs.hub.needs import Kind, needs_of
from opscope.inputs.hub.options import Options
from opscope.inputs.hub.processors import Processors
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub.row import Row
from opscope.inputs.hub.samples import SENTENCE
from opscope.inputs.hub.sounds import SoundEncoder
from opscope.inputs.hub.tokens import TextEncoder
from opscope.inputs.packages import missing_package
from opscope.messages import gist


class Encoder:
    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        self.model = model
        self.needs = needs_of(model)
        self._options = options
        self.processors = Processors(options)
        self.text = TextEncoder(model, self.processors, options.generate or 0)
        self._image = ImageEncoder(model.config, self.processors)
        self._sound = SoundEncoder(model.config, self.processors)

    def kinds(self, row: Row) -> list[Kind]:
        """The kinds of input that the model gets for this row, its own or built in."""
        taken = list(self.needs.kinds)
        if not self.needs.placeholders:
            return taken
        if row.kinds or self.processors.joint is None:
            return [kind for kind in taken if kind == "text" or kind in row.kinds]
        return ["text", *[kind for kind in taken if kind != "text"][:1]]

    def encode(self, row: Row) -> Batch:
        try:
            with quiet():
                batch = self._encode(row)
        except InputError:
            raise
        except ImportError as error:
            raise missing_package(row.place, error) from error
        except Exception as error:
            raise InputError(
                f"{row.place}: cannot prepare it for {type(self.model).__name__}: {gist(error)}; "
                "give ready tensors with --data FILE.safetensors"
            ) from error
        return self.complete(row.place, batch)

    def complete(self, place: str, batch: Batch) -> Batch:
        """Add what a decoder needs, and move everything to the model's device and dtype."""
        if (
            "decoder_input_ids" in self.needs.arguments
            and not batch.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
            and not self._options.generate
            and not _makes_decoder_input(self.model)
        ):
            with quiet():
                ids = self.text.decoder_ids(batch.get("input_ids"))
            examples = len(next(iter(batch.values())))
            batch = batch | {"decoder_input_ids": ids.expand(examples, -1).contiguous()}
        if missing := sorted(self.needs.required - batch.keys()):
            raise InputError(
                f"{place}: {type(self.model).__name__} also needs {', '.join(missing)}; "
                "give all its inputs as tensors with --data FILE.safetensors"
            )
        return dict(BatchFeature(batch).to(device=self._options.device, dtype=self.model.dtype))

    def _encode(self, row: Row) -> Batch:
        kinds = self.kinds(row)
        if self.needs.placeholders and len(kinds) > 1:
            return self._with_placeholders(row, kinds)
        batch: Batch = {}
        # Text comes last, so that an attention_mask is the text's.
        if "audio" in kinds:
            batch |= self._sound.encode(row, self.needs.kinds["audio"])
        if "image" in kinds:
            batch |= self._image.encode(row, self.needs.kinds["image"])
        if "text" in kinds:
            batch |= self.text.encode(row)
        if type(self.model).__name__.endswith("ForMultipleChoice"):
            batch = {name: _choices(value, row) for name, value in batch.items()}
        return {name: value for name, value in batch.items() if name in self.needs.arguments}

    def _with_placeholders(self, row: Row, kinds: list[Kind]) -> Batch:
        processor = self.processors.joint
        if processor is None or row.input_ids:
            raise InputError(
                f"{row.place}: joining a picture or sound to the prompt takes text and the "
                f"processor of {self._options.name}; give text alone, or ready tensors"
            )
        text = " ".join(row.texts) or SENTENCE
        media: Batch = {}
        if "image" in kinds:
            media["images"] = [picture_of(row)]
        if "audio" in kinds:
            media["audio"] = [self._sound.sound_of(row)]
        if processor.chat_template:
            content = [{"type": kind} for kind in kinds if kind != "text"]
            turn = {"role": "user", "content": [*content, {"type": "text", "text": text}]}
            text = processor.apply_chat_template([turn], add_generation_prompt=True)
        else:
            marks = (str(getattr(processor, f"{kind}_token", "")) for kind in kinds)
            text = "".join(mark for mark in marks if mark not in text) + text
        return dict(processor(text=[text], **media, return_tensors="pt"))


def _makes_decoder_input(model: PreTrainedModel) -> bool:
    """These heads shift the text themselves, each in the way that it was trained."""
    heads = ("ForSequenceClassification", "ForQuestionAnswering")
    return type(model).__name__.endswith(heads) and hasattr(model.config, "decoder_start_token_id")


def _choices(value: torch.Tensor, row: Row) -> torch.Tensor:
    """A row is one choice. The sample has a second, so that there is something to choose."""
    return torch.stack([value] if row.kinds else [value, value.flip(-1)], dim=1)
