"""One example, before any model's tokenizer or processor has seen it."""

from dataclasses import dataclass
from pathlib import Path

from opscope.inputs.hub.needs import Kind


@dataclass(frozen=True)
class Row:
    """Whatever a row leaves out, and the model needs, comes from the built-in sample."""

    place: str
    texts: tuple[str, ...] = ()  # One text, or a pair.
    input_ids: tuple[int, ...] = ()
    image: Path | None = None
    audio: Path | None = None

    @property
    def kinds(self) -> list[Kind]:
        given: dict[Kind, object] = {
            "text": self.texts or self.input_ids,
            "image": self.image,
            "audio": self.audio,
        }
        return [kind for kind, value in given.items() if value]
