"""A section's time by layer, then by the modules inside each, then by their kernels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opscope.ops.identity import path_name
from opscope.timing.choice import BEYOND_THE_MODEL
from opscope.timing.machine import peaks_of
from opscope.timing.sections import Section
from opscope.timing.summary import Row, rows_of


class Branch(NamedTuple):
    row: Row  # with all that is below it
    depth: int
    kernel: str | None  # if it is a leaf


def time_tree(section: Section) -> list[Branch]:
    """Each branch is followed by its parts, in the order in which they first ran."""
    # A key is the names from the layer down, since one module may be below two layers.
    children: dict[str, dict[str, str]] = defaultdict(dict)
    kernels: dict[str, str] = {}
    chains = []
    for layer, path, kernel in section.places():
        keys = [""]
        for name in _names_down_to(layer, path, kernel):
            keys.append(f"{keys[-1]} {name}")
            children[keys[-2]][keys[-1]] = name
        kernels[keys[-1]] = kernel or "module"
        chains.append(keys[1:])
    peaks = peaks_of(section.ledger.reader.store, section.threads)
    found = rows_of(section.summed(chains), float(section.round_ns().mean()), peaks)
    rows = {row.name: row for row in found}

    def below(parent: str, depth: int) -> Iterator[Branch]:
        for key, name in children[parent].items():
            yield Branch(replace(rows[key], name=name), depth, kernels.get(key))
            yield from below(key, depth + 1)

    return list(below("", 0))


def op_name(layer: str, path: str, kernel: str | None) -> str:
    """What ran beyond the model has the root's path, and is selected by its layer."""
    module = layer if layer in BEYOND_THE_MODEL else path_name(path)
    return module if kernel is None else f"{module}/{kernel}"


def _names_down_to(layer: str, path: str, kernel: str | None) -> list[str]:
    names, module = [layer], op_name(layer, path, None)
    if module.startswith(f"{layer}."):
        for part in module.removeprefix(f"{layer}.").split("."):
            names.append(f"{names[-1]}.{part}")
    elif module != layer:
        names.append(module)
    return [*names, op_name(layer, path, kernel)]
