"""A checkpoint's tokenizer and processors, each loaded when first needed, or None if absent."""

from functools import cached_property
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from opscope.errors import InputError
from opscope.inputs.hub.failures import explained
from opscope.inputs.hub.options import Options
from opscope.messages import say

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Processors:
    def __init__(self, options: Options) -> None:
        self.name = options.name
        self._options = options

    @cached_property
    def tokenizer(self) -> Any:
        with explained(self.name, "tokenizer"):
            tokenizer = self._load(transformers.AutoTokenizer, _TOKENIZER_FILES)
        # Without its vocabulary a tokenizer still loads, knowing the special tokens and a space.
        if tokenizer is None or len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            return None
        return tokenizer

    def tokenizer_for(self, place: str) -> Any:
        """Text has been given there, so there must be one."""
        if self.tokenizer is None:
            raise InputError(
                f"{place}: {self.name} has no tokenizer to read text with; "
                "save one beside the model, or give a table with an input_ids column"
            )
        return self.tokenizer

    @cached_property
    def image(self) -> Any:
        return self._load_if_installed(transformers.AutoImageProcessor, "image processor")

    @cached_property
    def audio(self) -> Any:
        with explained(self.name, "feature extractor"):
            return self._load(transformers.AutoFeatureExtractor, _PROCESSOR_FILES)

    @cached_property
    def joint(self) -> Any:
        """The processor that encodes text together with a picture or a sound."""
        if self.tokenizer is None:
            return None
        found = self._load_if_installed(transformers.AutoProcessor, "processor")
        return found if isinstance(found, transformers.ProcessorMixin) else None

    def present(self) -> list[Any]:
        """Return those that have been asked for, and exist."""
        names = ("tokenizer", "image", "audio", "joint")
        return [vars(self)[name] for name in names if vars(self).get(name) is not None]

    def _load_if_installed(self, auto: Any, part: str) -> Any:
        with explained(self.name, part):
            try:
                return self._load(auto, _PROCESSOR_FILES)
            except (ImportError, ValueError) as error:
                if "torchvision" not in str(error).lower():
                    raise
        say(f"the {part} of {self.name} is not used, as it needs the torchvision package")
        return None

    def _load(self, auto: Any, files: tuple[str, ...]) -> Any:
        local = self._options.local_files_only
        if not any(
            cached_file(
                self.name, file, local_files_only=local, _raise_exceptions_for_missing_entries=False
            )
            for file in files
        ):
            return None
        return auto.from_pretrained(
            self.name, trust_remote_code=self._options.trust_remote_code, local_files_only=local
        )
