"""What a dump records. Arguments, flags and the JSON config all end up as these."""

import json
from dataclasses import dataclass
from typing import Literal

from opscope.ops.ranges import Ranges
from opscope.ops.selector import Depth, Selector

Task = Literal["statistics", "tensor", "all"]


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    task: Task = "statistics"
    depth: Depth = "module"
    # An op is recorded if any selector matches it; with none, every op down to `depth` is.
    selectors: tuple[Selector, ...] = ()
    with_children: bool = False
    backward: bool = False
    # These narrow down whatever the selectors match. None, or no device, allows all.
    executions: Ranges | None = None
    ranks: Ranges | None = None
    devices: tuple[str, ...] = ()
    filter_level: int = 1
    # Store only modules' inputs and outputs, which is all that a rerun needs.
    borders_only: bool = False

    def to_json(self) -> str:
        """Describe them for the `settings` column of the `rounds` table."""
        return json.dumps(
            {
                "task": self.task,
                "depth": self.depth,
                "only": [selector.text for selector in self.selectors],
                "save_child": self.with_children,
                "backward": self.backward,
                "filter_level": self.filter_level,
            }
        )
