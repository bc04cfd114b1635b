"""Tensors that a port saved by name, read as a run (docs/foreign.md). Nothing imports torch."""

from opscope.formats.named.files import tensor_files
from opscope.formats.named.reader import NamedFolder

__all__ = ["NamedFolder", "tensor_files"]
