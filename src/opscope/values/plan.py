"""One version of the settings, applied to the models at hand."""

from collections.abc import Sequence

from opscope.messages import counted
from opscope.ops.op import Op
from opscope.ops.selection import Selection
from opscope.ops.selector import device_matches
from opscope.ops.unit import Unit
from opscope.values.settings import Settings


class Plan:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.settings_json = settings, settings.to_json()
        self.selection = Selection(settings.selectors, settings.depth, settings.with_children)
        self.may_take = self.selection.may_take
        self.watches_kernels = False
        self.stores_modules = settings.task != "statistics"
        self.stores_parameters = self.stores_modules and not settings.borders_only
        # As in ATB, filter_level counts only with save_child.
        self.stores_kernels = self.stores_parameters and not (
            settings.with_children and settings.filter_level == 2
        )
        self.has_observed = False
        self.has_recorded = False
        self.warnings: set[str] = set()
        self._devices_seen: set[str] = set()
        narrowed = settings.executions is not None or settings.devices
        self.takes = self._takes_narrowed if narrowed else self.selection.takes

    def fit(self, units: Sequence[Unit]) -> None:
        """Call this first, and again whenever a model's tree has changed."""
        self.selection.forget_places()
        self.watches_kernels = self.selection.may_take_kernels(units)

    def is_over(self, root: Unit) -> bool:
        """Say whether every module that runs is past the last execution asked for."""
        if self.settings.executions is None:
            return False
        lasts = [last for _, last in self.settings.executions.spans]
        if None in lasts:
            return False
        end = max((last + 1 for last in lasts if last is not None), default=0)
        return all(unit.executions >= end for unit in root.walk() if unit.callable)

    def why_nothing(self, root: Unit) -> str | None:
        """Explain a round without rows, if `device` or `exec_range` will go on preventing them."""
        wanted, seen = self.settings.devices, sorted(self._devices_seen)
        if seen and not any(device_matches(w, device) for w in wanted for device in seen):
            return f'device "{",".join(wanted)}" matches no op; this process uses {", ".join(seen)}'
        executions = self.settings.executions
        ran = min((unit.executions for unit in root.walk() if unit.executions), default=0)
        if (
            executions
            and executions.spans
            and all(last is not None and last < ran - 1 for _, last in executions.spans)
        ):
            return (
                "exec_range is already past: rounds are counted while dumping is off too; "
                'set it to "all", or to rounds still to come'
            )
        return None

    def why_never(self, units: Sequence[Unit]) -> str | None:
        """At the end, explain a dump whose `exec_range` was never reached."""
        spans = self.settings.executions.spans if self.settings.executions else ()
        ran = max((unit.executions for unit in units), default=0)
        if self.has_recorded or not spans or any(first < ran for first, _ in spans):
            return None
        return f"exec_range was never reached: no op ran more than {counted(ran, 'time')}"

    def _takes_narrowed(self, op: Op) -> bool:
        settings = self.settings
        if not self.selection.takes(op):
            return False
        if settings.devices:
            device = op.round.device_of(op.unit)
            self._devices_seen.add(device)
            if not any(device_matches(wanted, device) for wanted in settings.devices):
                return False
        return settings.executions is None or op.execution in settings.executions
