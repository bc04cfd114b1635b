"""The steps of loading, cheapest first, so that a mistake is found before a long download."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar, overload

from transformers import PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.architecture import check_generates
from opscope.inputs.hub.checkpoint import load_config, load_weights
from opscope.inputs.hub.data import Examples, read_examples
from opscope.inputs.hub.encoder import Encoder
from opscope.inputs.hub.generation import check_room, greedy
from opscope.inputs.hub.loaded import Batch, LoadedModel
from opscope.inputs.hub.needs import Kind
from opscope.inputs.hub.options import Options
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub.row import Row
from opscope.inputs.hub.tensors import TENSOR_SUFFIXES, Tensors, read_tensors
from opscope.inputs.hub_files import hub_is_unreachable
from opscope.messages import counted

_Item = TypeVar("_Item")


def load_checked(options: Options, given: PreTrainedModel | None = None) -> LoadedModel:
    data = None if options.data is None else read_data(options.data)
    model, options = load_model(options) if given is None else (given, options)
    if given is not None and options.generate:
        check_room(given.config, options.generate)
        check_generates(type(given), options)
    with quiet():
        encoder = Encoder(model, options)
        if data is None:
            batches, description = _sample(encoder)
        elif isinstance(data, Tensors):
            batches, description = _tensors(data, encoder, options.max_rows)
        else:
            batches, description = _examples(data, encoder, options.max_rows)
    count = options.generate
    return LoadedModel(model, batches, description, lambda m: greedy(m, count) if count else m)


def load_model(options: Options) -> tuple[PreTrainedModel, Options]:
    """The options come back knowing whether the Hub can be reached."""
    with quiet():
        options = replace(options, local_files_only=hub_is_unreachable(options.name))
        config = load_config(options)
        if options.generate:
            check_room(config, options.generate)
        return load_weights(config, options), options


def read_data(file: Path, columns: Sequence[str] = ()) -> Tensors | Examples:
    is_tensors = file.suffix.lower() in TENSOR_SUFFIXES
    return read_tensors(file) if is_tensors else read_examples(file, columns)


def _sample(encoder: Encoder) -> tuple[Sequence[Batch], str]:
    kinds_taken(encoder)
    row = Row("the built-in sample")
    batch = encoder.encode(row)
    description = f"built-in sample {' and '.join(encoder.kinds(row))}"
    if "input_ids" in batch:
        description += f", {counted(batch['input_ids'].shape[-1], 'token')}"
    return [batch], description


def _examples(
    data: Examples, encoder: Encoder, max_rows: int | None
) -> tuple[Sequence[Batch], str]:
    rows = data.rows(kinds_taken(encoder), max_rows)
    description = _rows_of(data.file, len(rows), len(data.content))
    if added := [kind for kind in encoder.kinds(rows[0]) if kind not in rows[0].kinds]:
        description += f", with built-in sample {' and '.join(added)}"
    return _Batches(rows, encoder.encode), description


def _tensors(data: Tensors, encoder: Encoder, max_rows: int | None) -> tuple[Sequence[Batch], str]:
    rows = data.rows(encoder)
    batches = _Batches(rows[:max_rows], lambda row: encoder.complete(str(data.file), row))
    return batches, _rows_of(data.file, len(batches), len(rows))


def kinds_taken(encoder: Encoder) -> list[Kind]:
    if not encoder.needs.kinds:
        raise InputError(
            f"{type(encoder.model).__name__} takes {encoder.model.main_input_name}, which is not "
            "text, an image or audio; give its inputs as tensors with --data FILE.safetensors"
        )
    return list(encoder.needs.kinds)


def _rows_of(file: Path, used: int, total: int) -> str:
    first = f"first {used:,} of " if used < total else ""
    return f"{first}{counted(total, 'row')} of {file.name}"


class _Batches(Sequence[Batch], Generic[_Item]):
    """Encodes a row when it is asked for, since a table of pictures need not fit in memory."""

    def __init__(self, rows: list[_Item], encode: Callable[[_Item], Batch]) -> None:
        self._rows = rows
        self._encode = encode
        # Data that does not suit the model then fails now, before a run folder is made.
        self._first = encode(rows[0])

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        return self._first if index == 0 else self._encode(self._rows[index])
