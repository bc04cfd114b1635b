"""Finds a model's layers (an embedding, each block, the final norm, the head) and numbers them."""

from collections import Counter
from collections.abc import Iterator

from opscope.ops.unit import Unit


def assign_layers(root: Unit) -> None:
    """Set the level, id and layer number of every unit, from the shape of the tree alone."""
    for unit in root.walk():
        unit.level, unit.id, unit.layer_number = "container", None, None
    layers = list(_layers_in(root)) or [root]
    for position, layer in enumerate(layers):
        for unit in layer.walk():
            unit.level, unit.layer_number = "module", _number_in_name(layer)
        layer.level = "layer"
        _assign_ids(layer, str(position))
    if root.level == "container":
        root.id_count = len(layers)


def _layers_in(container: Unit) -> Iterator[Unit]:
    blocks = _blocks_of(container)
    only_child = len(container.children) == 1
    for child in container.children:
        opens = child not in blocks and (_holds_blocks(child) or (only_child and _parts_of(child)))
        if opens or not child.callable:
            yield from _layers_in(child)
        else:
            yield child


def _blocks_of(unit: Unit) -> set[Unit]:
    """Return the children that are numbered repeats of one composite module."""
    numbered = [c for c in unit.children if c.children and _number_in_name(c) is not None]
    if not unit.callable:
        return set(numbered)
    repeats = Counter(child.type_name for child in numbered)
    # A Sequential of one block is a stack too: that is how small test models are cut down.
    needed = 1 if len(unit.children) == 1 and unit.children[0].path[-2:] in ("0", ".0") else 2
    return {
        child
        for child in numbered
        if repeats[child.type_name] >= needed and not _is_stage(child)  # ResNet's layer1, ...
    }


def _is_stage(unit: Unit) -> bool:
    return unit.type_name == "Sequential" and len(_blocks_of(unit)) == len(unit.children)


def _holds_blocks(unit: Unit) -> bool:
    is_list = not unit.callable and any(child.callable for child in unit.children)
    return is_list or bool(_blocks_of(unit)) or any(map(_holds_blocks, _parts_of(unit)))


def _parts_of(unit: Unit) -> list[Unit]:
    """Weight norm and its kin are kept in lists, but only compute a weight."""
    return [child for child in unit.children if not child.path.endswith(".parametrizations")]


def _number_in_name(unit: Unit) -> int | None:
    digits = unit.path[len(unit.path.rstrip("0123456789")) :]
    return int(digits) if digits and unit.parent else None


def _assign_ids(unit: Unit, id: str) -> None:
    children = list(_callable_children(unit))
    unit.id, unit.id_count = id, len(children)
    for position, child in enumerate(children):
        _assign_ids(child, f"{id}_{position}")


def _callable_children(unit: Unit) -> Iterator[Unit]:
    for child in unit.children:
        if child.callable:
            yield child
        else:
            yield from _callable_children(child)
