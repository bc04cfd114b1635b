"""A model with the rows of a file to score it on: labelled examples, running text, or tensors."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from transformers import PreTrainedModel

from opscope.errors import InputError
from opscope.inputs.hub.data import Examples
from opscope.inputs.hub.encoder import Encoder
from opscope.inputs.hub.labels import classes_of, label_column
from opscope.inputs.hub.loaded import Batch
from opscope.inputs.hub.loading import kinds_taken, load_model, read_data
from opscope.inputs.hub.needs import input_limits
from opscope.inputs.hub.options import Options
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub.row import Row
from opscope.inputs.hub.tensors import Tensors
from opscope.inputs.table import Table
from opscope.inputs.text import read_text
from opscope.inputs.words import either, shown
from opscope.messages import counted

Task = Literal["classify", "predict_tokens", "other"]
# Of a larger file, this much is drawn at random, unless --max-rows says how much to take.
_TEXT_ROWS, _MEDIA_ROWS, _TOKENS = 4096, 512, 16384
_WINDOW, _SHORTEST_WINDOW, _FEWEST_WINDOWS = 512, 32, 8
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Columns:
    inputs: Sequence[str] = ()
    label: str | None = None


@dataclass(frozen=True)
class ScoredRows:
    rows: list[Batch]  # each a batch of one
    description: str
    labels: list[int] | None = None
    share_of_file: float = 1.0
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Scored:
    model: PreTrainedModel
    task: Task
    processors: list[Any]
    data: ScoredRows


def load_scored(options: Options, columns: Columns, seed: int) -> Scored:
    named = [*columns.inputs, *filter(None, [columns.label])]
    data = None if options.data is None else read_data(options.data, named)
    table = data.content if isinstance(data, Examples) and isinstance(data.content, Table) else None
    if table is not None:
        for column in named:
            table.values(column)
        columns = replace(columns, label=label_column(table, columns.label))
    elif named:
        raise InputError(
            f"{options.data or '--data'}: there is no table to find the column {shown(named[0])} "
            "in; give a TSV, CSV, JSONL or Parquet file"
        )
    model, options = load_model(options)
    with quiet():
        encoder = Encoder(model, options)
        task, reader = _task_of(encoder), _Reader(encoder, options.max_rows, random.Random(seed))
        if isinstance(data, Tensors):
            rows = reader.tensors(data, task)
        elif data is None:
            kinds_taken(encoder)
            rows = ScoredRows([encoder.encode(Row("the built-in sample"))], "the built-in sample")
        elif task == "predict_tokens" and table is None and data.rows(["text"], 1):
            rows = reader.running_text(data.file)
        else:
            rows = reader.examples(data, columns, task)
        if "text" in encoder.needs.kinds:
            encoder.processors.tokenizer  # noqa: B018  It is saved even if the rows are token ids.
    return Scored(model, task, encoder.processors.present(), rows)


def _task_of(encoder: Encoder) -> Task:
    model = encoder.model
    if re.search("For(Sequence|Image|Audio|Video)Classification", type(model).__name__):
        has_one_answer = model.config.problem_type in (None, "single_label_classification")
        return "classify" if has_one_answer and len(_class_names(model)) > 1 else "other"
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    return "predict_tokens" if is_causal and list(encoder.needs.kinds) == ["text"] else "other"


def _class_names(model: PreTrainedModel) -> dict[int, str]:
    return {int(number): str(name) for number, name in (model.config.id2label or {}).items()}


@dataclass(frozen=True)
class _Reader:
    encoder: Encoder
    max_rows: int | None
    chance: random.Random

    def examples(self, data: Examples, columns: Columns, task: Task) -> ScoredRows:
        kinds = kinds_taken(self.encoder)
        rows = data.rows(kinds, self.max_rows, columns.inputs, columns.label)
        labels, notes = None, []
        if isinstance(table := data.content, Table):
            if task == "classify" and columns.label:
                names = _class_names(self.encoder.model)
                labels = classes_of(table, columns.label, names, len(rows))
            elif task == "classify" and len(table.columns) > 1:
                notes.append(
                    f"{data.file} has no column of labels; "
                    f"if they are in {either(table.columns)}, name it with --label-column"
                )
            elif columns.label:
                notes.append(
                    f"the column {shown(columns.label)} is not used, as a "
                    f"{type(self.encoder.model).__name__} does not give a row one class"
                )
        drawn = self._drawn(range(len(rows)), _TEXT_ROWS if kinds == ["text"] else _MEDIA_ROWS)
        encoded = [self.encoder.encode(rows[n]) for n in drawn]
        if task == "predict_tokens":
            tokens = sum(row["input_ids"].numel() for row in encoded)
            encoded = self._drawn(encoded, max(_FEWEST_WINDOWS, len(encoded) * _TOKENS // tokens))
        return ScoredRows(
            encoded,
            _part_of(data.file, len(encoded), len(rows), "row"),
            labels and [labels[n] for n in drawn],
            len(encoded) / len(rows),
            notes,
        )

    def running_text(self, file: Path) -> ScoredRows:
        """Cut the text into windows of one length, as perplexity is usually measured."""
        tokenizer = self.encoder.processors.tokenizer_for(str(file))
        limits = input_limits(self.encoder.model)
        text = read_text(file)
        if self.max_rows is not None:
            text = "".join(re.findall(r"\s*\S[^\n]*\n?", text)[: self.max_rows])
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if len(ids) < 2:
            raise InputError(f"{file}: it has {counted(len(ids), 'token')}; give more text")
        length = max(len(ids) // _FEWEST_WINDOWS, _SHORTEST_WINDOW)
        length = min(length, _WINDOW, limits.positions or _WINDOW, len(ids))
        starts = range(0, len(ids) - length + 1, length)
        rows = [
            self.encoder.encode(Row(str(file), input_ids=tuple(ids[start : start + length])))
            for start in self._drawn(starts, _TOKENS // length)
        ]
        description = _part_of(file, len(rows), len(starts), f"{length}-token window")
        return ScoredRows(rows, description, share_of_file=len(rows) / len(starts))

    def tensors(self, data: Tensors, task: Task) -> ScoredRows:
        inputs = {name: value for name, value in data.by_name.items() if name != "labels"}
        rows = Tensors(data.file, inputs).rows(self.encoder)
        labels = data.by_name.get("labels") if task == "classify" else None
        if labels is not None:
            self._check_labels(data.file, labels, len(rows))
        rows = [self.encoder.complete(str(data.file), row) for row in rows[: self.max_rows]]
        description = _part_of(data.file, len(rows), len(rows), "row")
        return ScoredRows(
            rows, description, None if labels is None else labels[: len(rows)].tolist()
        )

    def _check_labels(self, file: Path, labels: torch.Tensor, rows: int) -> None:
        classes = len(_class_names(self.encoder.model))
        if labels.shape != (rows,) or labels.is_floating_point():
            raise InputError(
                f'{file}: "labels" is {list(labels.shape)} of {labels.dtype}; '
                f"give one whole number for each of the {counted(rows, 'row')}"
            )
        for row in ((labels < 0) | (labels >= classes)).nonzero()[:1, 0].tolist():
            raise InputError(
                f'{file}:row {row + 1}: "labels" is {int(labels[row])}, which is no class of this '
                f"model; write a number from 0 to {classes - 1}"
            )

    def _drawn(self, items: Sequence[_Item], count: int) -> list[_Item]:
        if self.max_rows is not None or len(items) <= count:
            return list(items)
        return [items[n] for n in sorted(self.chance.sample(range(len(items)), count))]


def _part_of(file: Path, used: int, total: int, noun: str) -> str:
    part = f"{used:,} drawn from " if used < total else ""
    return f"{part}{counted(total, noun)} of {file.name}"
