"""What `--model` and its options ask for. Importing this loads neither torch nor transformers."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelRequest:
    """The options as typed; `opscope.inputs.hub.load` checks them."""

    name: str
    data: Path | None = None
    dtype: str | None = None
    device: str | None = None
    generate: int | None = None
    trust_remote_code: bool = False
    max_rows: int | None = None
    attention: str | None = None
