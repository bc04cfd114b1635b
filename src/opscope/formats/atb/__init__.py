"""msProbe's ATB dump tree, written and read (docs/atb.md). Nothing here imports torch."""

from opscope.formats.atb.export import AtbSummary, export_atb
from opscope.formats.atb.locate import is_atb
from opscope.formats.atb.reader import AtbFolder
from opscope.formats.atb.writer import AtbWriter

__all__ = ["AtbFolder", "AtbSummary", "AtbWriter", "export_atb", "is_atb"]
