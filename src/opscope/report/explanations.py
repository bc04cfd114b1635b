"""What `run --explain` found, as a screen of text. `--json` has every layer on its own."""

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from opscope.messages import counted, printable
from opscope.ops.identity import path_name, place_name
from opscope.precision.explanation import Explanation, LayerExplanation
from opscope.precision.rules.terms import GEMMS
from opscope.report.text import table

_Fact = TypeVar("_Fact", bound=Hashable)
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?=[./ )]|$)")
# Longer lists of names are folded.
_ROWS_SPELLED_OUT, _NAMES_SPELLED_OUT = 12, 4


def render_explanation(explanation: Explanation) -> list[str]:
    controlled = [layer for layer in explanation.layers if layer.is_controlled]
    lines = [f"Recipe {explanation.recipe}; {counted(len(controlled), 'layer')} under control."]
    lines += ["", *_decisions(controlled)] if controlled else []

    formats = dict.fromkeys(
        f"  {gemm}: {'; '.join(f'{name} {title}' for name, title in verdict.tensors.items())}"
        for layer in controlled
        for gemm, verdict in layer.gemms.items()
        if set(verdict.tensors.values()) - {"high precision", "fp32"}
    )
    lines += ["", "Formats, emulated:", *formats] if formats else []
    logs = _grouped((path_name(x.path), log) for x in explanation.layers for log in x.logs)
    lines += ["", "Logged:", *logs] if logs else []
    beyond = _grouped((place_name(x.path, x.kernel), x.reason) for x in explanation.uncontrolled)
    lines += ["", "Not under control:", *beyond] if beyond else []
    lines += ["", *explanation.problems] if explanation.problems else []
    return [printable(line) for line in [*lines, ""]]


def _decisions(layers: list[LayerExplanation]) -> list[str]:
    """Tabulate each GEMM's format, with what decided it as a footnote."""
    notes: dict[str, int] = {}

    def cells(layer: LayerExplanation) -> Iterator[str]:
        for verdict in (layer.gemms[gemm] for gemm in GEMMS):
            marks = (f" [{notes.setdefault(by, len(notes) + 1)}]" for by in verdict.decided_by)
            yield verdict.summary + "".join(marks)

    folded = _folded([(_name(x), tuple(cells(x))) for x in layers], _ROWS_SPELLED_OUT)
    rows = [(name, *decided) for name, decided in folded]
    footnotes = [f"[{number}] {place}" for place, number in notes.items()]
    return [*table(("layer", *GEMMS), rows, left_columns=4), *footnotes]


def _name(layer: LayerExplanation) -> str:
    path = path_name(layer.path)
    return path if layer.name == layer.path else f"{path} ({layer.name})"


def _grouped(facts: Iterable[tuple[str, str]]) -> list[str]:
    """Put each text above the names that it holds for."""
    groups: dict[str, list[str]] = {}
    for name, text in _folded(list(facts), _NAMES_SPELLED_OUT):
        groups.setdefault(text, []).append(f"    {name}")
    return [line for text, names in groups.items() for line in (f"  {text}", *names)]


def _folded(facts: list[tuple[str, _Fact]], limit: int) -> list[tuple[str, _Fact]]:
    """Join the names that have one fact and differ only in their numbers."""
    if len(facts) <= limit:
        return facts
    patterns: dict[str, dict[_Fact, list[str]]] = {}
    for name, fact in facts:
        patterns.setdefault(_NUMBER.sub("*", name), {}).setdefault(fact, []).append(name)
    return [
        (f"{pattern} ({_numbers(names)})" if names[1:] else names[0], fact)
        for pattern, by_fact in patterns.items()
        for fact, names in by_fact.items()
    ]


def _numbers(names: list[str]) -> str:
    """Spell the names' first numbers, which are their blocks', as `0-3, 5`."""
    numbers = sorted({int(number) for name in names for number in _NUMBER.findall(name)[:1]})
    runs = itertools.groupby(enumerate(numbers), key=lambda each: each[1] - each[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return text if len(numbers) == len(names) else f"{len(names)} in {text}"
