"""msProbe's dumps of PyTorch models, read as runs (docs/foreign.md)."""

from opscope.formats.msprobe.locate import is_msprobe
from opscope.formats.msprobe.reader import MsprobeFolder

__all__ = ["MsprobeFolder", "is_msprobe"]
