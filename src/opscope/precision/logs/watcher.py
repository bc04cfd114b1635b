"""Does to one tensor what the logging features ask for."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from opscope.precision.casts import measure_cast
from opscope.precision.control.shards import is_replicated, shard_of
from opscope.precision.control.site import Site
from opscope.precision.logs.ledger import Heading, Ledger
from opscope.precision.logs.summaries import Summary, Totals
from opscope.precision.logs.tensor_dumps import TensorDumps
from opscope.precision.logs.weight_gradients import WeightGradients
from opscope.precision.moments import max_blockwise_dynamic_range, moments_of
from opscope.precision.recipes import Cast, recipe_named
from opscope.precision.rules.actions import Dump, Inspect, Log, Rule
from opscope.precision.rules.statistics import DELAYED, OfBlocks, OfRounding, OfValues
from opscope.precision.scalars import Scalar, greatest
from opscope.store.recording import Recording
from opscope.torch_private.dispatcher import unobserved
from opscope.torch_private.memory import has_no_values


class Watcher:
    def __init__(self, recording: Recording, note: Callable[[Rule, str], None]) -> None:
        self.ledger = Ledger()
        self.weight_gradients = WeightGradients(recording.notice)
        self._recording, self._note = recording, note
        self._dumps = TensorDumps(recording)
        self._weights_seen: set[tuple[str, str]] = set()

    def see(self, site: Site, name: str, tensor: Tensor) -> None:
        """Take one call's tensor. Whatever goes wrong here, the model runs on."""
        if self._recording.ended or not tensor.is_floating_point() or has_no_values(tensor):
            return
        if name == "weight":  # Every micro-batch has the same.
            if (site.layer.path, site.part) in self._weights_seen:
                return
            self._weights_seen.add((site.layer.path, site.part))
        try:
            with unobserved():
                self._take(site, name, tensor.detach())
        except Exception as fault:
            self._recording.abort(fault)

    def end_step(self) -> None:
        self._weights_seen.clear()
        for site, total in self.weight_gradients.take():
            self._measure(site, "wgrad", total, is_shared=False)

    def _take(self, site: Site, name: str, tensor: Tensor) -> None:
        values = shard_of(tensor)
        values = values.values() if values.is_nested else values
        if not values.numel() or (name == "wgrad" and self.weight_gradients.add(site, values)):
            return
        if name == "weight" and "wgrad" in site.plan.watchers:
            self.weight_gradients.note_weight(site, values)
        is_shared = name in ("weight", *site.repeated) or is_replicated(tensor)
        self._measure(site, name, values, is_shared)

    def _measure(self, site: Site, name: str, values: Tensor, is_shared: bool) -> None:
        def enter(quantities: Mapping[str, str], summary: Summary) -> None:
            layer, named = site.layer, tuple(quantities.items())
            self.ledger.add(
                Heading(layer.path, layer.name, name, named, site.part, is_shared), summary
            )

        # Sections add up, so each pass is made once for all that ask for it.
        passes: dict[OfValues | OfBlocks | OfRounding, tuple[Rule, dict[str, str]]] = {}
        dumps, called = [], []
        for rule in site.plan.watchers.get(name, ()):
            if isinstance(rule.action, Log):
                for stat in rule.action.statistics:
                    passes.setdefault(stat.source, (rule, {}))[1][stat.name] = stat.quantity
            elif isinstance(rule.action, Dump):
                dumps.append(rule.action)
                if rule.action.quantized and site.plan.cast_of(name, False) is None:
                    self._note(rule, f"has no quantized {name} where a layer is in high precision")
            elif isinstance(rule.action, Inspect) and rule.action not in called:
                called.append(rule.action)
                for title, number in self._called(site, rule, rule.action, name, values).items():
                    enter({title: rule.action.merge}, Totals.of(number, values.numel()))
        for source, (rule, quantities) in passes.items():
            if (summary := self._summary(site, rule, source, name, values)) is not None:
                enter(quantities, summary)
        if dumps:
            self._dumps.save(site, name, values, dumps)

    def _summary(
        self, site: Site, rule: Rule, source: object, name: str, values: Tensor
    ) -> Summary | None:
        if isinstance(source, OfValues):
            return moments_of(values)
        matrix = values.reshape(-1, values.shape[-1] if values.dim() else 1)
        if isinstance(source, OfBlocks):
            widest = max_blockwise_dynamic_range(matrix, source.block_size, source.dims)
            if source.both_ways and source.dims == 1:
                widest = greatest(
                    widest, max_blockwise_dynamic_range(matrix.t(), source.block_size, 1)
                )
            return Totals.of(widest, values.numel())
        assert isinstance(source, OfRounding)
        cast = self._trial_cast(site, rule, source, name)
        if cast is None:
            return None
        return measure_cast(matrix, cast, **site.cast_arguments(cast, name, source.columnwise))

    def _trial_cast(self, site: Site, rule: Rule, source: OfRounding, name: str) -> Cast | None:
        in_use, recipe = site.plan.cast_of(name, source.columnwise), site.moment.recipe
        if source.recipe is None:
            if in_use is None:
                advice = "to try a recipe on them, put it before the statistic, as mxfp8_mse"
                self._note(rule, f"skips the layers that are in high precision; {advice}")
            return in_use
        if source.recipe == DELAYED and (in_use is None or in_use.scaling != "delayed"):
            self._note(rule, f"skips {DELAYED}'s statistics where that recipe is not in use")
            return None
        if recipe is None or recipe.name != source.recipe:
            recipe = recipe_named(source.recipe)
        return recipe.cast(name, source.columnwise) if recipe else None

    def _called(
        self, site: Site, rule: Rule, inspect: Inspect, name: str, values: Tensor
    ) -> dict[str, Scalar]:
        try:
            found = site.call(inspect, name, values)
            found = found if isinstance(found, Mapping) else {rule.feature: found}
            return {str(stat): _scalar(v) for stat, v in found.items() if v is not None}
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(last.filename).name}:{last.lineno}"
            self._note(rule, f"logs nothing where it raises {type(error).__name__} ({place})")
            return {}


def _scalar(value: Any) -> Scalar:
    is_on_device = isinstance(value, Tensor) and value.device.type != "cpu"
    return value.reshape(()).float() if is_on_device else float(value)
