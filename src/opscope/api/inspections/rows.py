"""Joins what the stages found into one tree of layers, modules and kernels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from opscope.api.inspections.kernel_times import KernelTimes, Place, Spent
from opscope.api.inspections.stored import Study
from opscope.ops.identity import ROOT_NAME, place_name
from opscope.ops.unit import Unit
from opscope.report.inspection import Row
from opscope.timing.module_times import ModuleTimes
from opscope.values.digest import Digest, Slot

_HEAVY = re.compile(r"mm$|convolution|attention|linear")


@dataclass(frozen=True)
class Evidence:
    digest: Digest
    modules: ModuleTimes
    kernels: KernelTimes
    study: Study

    def skips_rounds(self) -> bool:
        """A program that was killed has left no count of those, only the gaps."""
        read = self.digest.history["round"].unique().to_pylist()
        return self.study.unread_rounds > 0 or max(read, default=-1) >= len(read)

    def can_judge(self, format: str) -> bool:
        """Say whether the root was called and gave finite floats, as `tune` and a ranking need."""
        was_called = any((slot.path, slot.kernel) == ("", None) for slot in self.digest.slots)
        return was_called and format in self.study.emulation.output_errors


def layer_rows(evidence: Evidence) -> list[Row]:
    """Layers are in the order in which they first ran, and so are the modules and the kernels."""
    return _Joiner(evidence).layers()


class _Joiner:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._study = evidence, evidence.study
        self._units = evidence.digest.units
        self._outputs: dict[Place, list[Slot]] = {}
        for slot in evidence.digest.slots:
            outputs = self._outputs.setdefault((slot.path, slot.kernel), [])
            outputs += [slot] * (slot.role == "output")
        # Some modules are never called, and only lend their weights.
        unseen = [(path, None) for path in self._study.emulation.linears]
        self._kernels: dict[str, dict[str, None]] = defaultdict(dict)
        self._children: dict[str | None, dict[str, None]] = defaultdict(dict)
        for path, kernel in (*self._outputs, *evidence.kernels.by_place, *unseen):
            self._add(path, kernel)
        self._saved_ns, self._sent_bytes = self._savings(), self._traffic()

    def layers(self) -> list[Row]:
        # A script's other models, such as its loss, follow the one that has bare paths.
        paths = sorted(self._children[None], key=lambda path: not _is_main(self._units[path]))
        layers = [self._module(path, 1) for path in paths]
        return [*layers, *self._own_code(layers)]

    def _own_code(self, layers: list[Row]) -> list[Row]:
        """Give the code between the layers a row, if it is all there is or multiplies matrices."""
        above = [u.path for u in self._units.values() if u.level == "container" and _is_main(u)]
        kernels = [self._kernel(path, name, 1) for path in above for name in self._kernels[path]]
        if not above or (layers and not any(_HEAVY.search(row.type) for row in kernels)):
            return []
        values = _values(self._outputs.get(("", None), []))
        row = Row(ROOT_NAME, "", None, "layer", self._units[""].type_name, **values, parts=kernels)
        if self._study.traffic:
            in_layers = sum(layer.sent_bytes or 0 for layer in layers)
            row = replace(row, sent_bytes=self._sent_bytes[""] - in_layers)
        total_ns = self._evidence.modules.total_ns
        own_ns = total_ns and max(total_ns - sum(layer.duration_ns or 0 for layer in layers), 0)
        return [self._timed(row, own_ns, self._spent_in(above), 1)]

    def _add(self, path: str, kernel: str | None) -> None:
        if kernel is not None:
            self._kernels[path][kernel] = None
        for unit in self._lineage(path):
            if unit.level != "container":
                holder = unit.parent.path if unit.parent and unit.level == "module" else None
                self._children[holder][unit.path] = None

    def _lineage(self, path: str) -> Iterable[Unit]:
        return self._units[path].lineage() if path in self._units else ()

    def _inside(self, path: str) -> Iterator[str]:
        yield path
        for child in self._children[path]:
            yield from self._inside(child)

    def _spent_in(self, paths: Iterable[str]) -> Spent:
        by_place = self._evidence.kernels.by_place
        places = ((p, kernel) for p in paths for kernel in (None, *self._kernels[p]))
        parts = [by_place[place] for place in places if place in by_place]
        return Spent(*(sum(getattr(part, name) for part in parts) for name in vars(Spent())))

    def _fit(self, path: str) -> float:
        """Kernels are timed in other calls than modules, and must not outgrow their module."""
        on_the_clock, in_kernels = self._time_of(path), self._spent_in(self._inside(path)).time_ns
        return min(on_the_clock / in_kernels, 1) if on_the_clock and in_kernels else 1

    def _time_of(self, path: str) -> float | None:
        return self._evidence.modules.by_path_ns.get(path)

    def _working_ns(self, path: str) -> float:
        duration_ns = self._time_of(path) or 0
        return duration_ns - _waiting_ns(duration_ns, self._spent_in(self._inside(path)))

    def _savings(self) -> dict[str, float]:
        """Apply each op's speed-up to the time in which it works, as INT8 shortens no wait."""
        sharing: dict[str | None, dict[str, tuple[float, float]]] = defaultdict(dict)
        for path, pair in self._study.int8_times_ns.items():
            timed = (u.path for u in self._lineage(path) if self._time_of(u.path) is not None)
            holder = next(timed, None)
            sharing[holder][path] = pair
        saved: dict[str, float] = {}
        for holder, pairs in sharing.items():
            before_ns = sum(before for before, _ in pairs.values())
            if holder is not None and before_ns:
                scale = self._working_ns(holder) / before_ns
                # A fused fast path does more than these ops, which get at most their own time.
                scale = scale if holder in pairs else min(scale, 1)
                saved |= {path: scale * (before - after) for path, (before, after) in pairs.items()}
        return saved

    def _traffic(self) -> Counter[str]:
        """Sum each module's bytes with those of all that it holds."""
        sent: Counter[str] = Counter()
        for path, by_group in self._study.traffic.sent_bytes.items() if self._study.traffic else ():
            for unit in self._lineage(path):
                sent[unit.path] += sum(by_group.values())
        return sent

    def _module(self, path: str, fit: float) -> Row:
        fit = min(fit, self._fit(path))
        modules = [self._module(child, fit) for child in self._children[path]]
        kernels = [self._kernel(path, kernel, fit) for kernel in self._kernels[path]]
        found, unit = self._study.emulation, self._units[path]

        def gathered(own: dict[str, float], column: str, fold: Any) -> Any:
            values = [own.get(path), *(getattr(module, column) for module in modules)]
            known = [value for value in values if value is not None]
            return fold(known) if known else None

        row = Row(
            place_name(path, None),
            path,
            None,
            "layer" if unit.level == "layer" else "module",
            unit.type_name,
            **_values(self._outputs.get((path, None), [])),
            outlier_ratio=gathered(found.outlier_ratios, "outlier_ratio", max),
            int8_error=gathered(found.errors["int8"], "int8_error", max),
            fp8_error=gathered(found.errors["fp8"], "fp8_error", max),
            int8_saved_ns=gathered(self._saved_ns, "int8_saved_ns", sum),
            sent_bytes=self._sent_bytes[path] if self._study.traffic and _is_main(unit) else None,
            parts=[*modules, *kernels],
        )
        return self._timed(row, self._time_of(path), self._spent_in(self._inside(path)), fit)

    def _kernel(self, path: str, kernel: str, fit: float) -> Row:
        values = _values(self._outputs.get((path, kernel), []))
        row = Row(place_name(path, kernel), path, kernel, "kernel", kernel, **values)
        return self._timed(row, None, self._evidence.kernels.by_place.get((path, kernel)), fit)

    def _timed(self, row: Row, on_the_clock: float | None, spent: Spent | None, fit: float) -> Row:
        kernels, total_ns = self._evidence.kernels, self._evidence.modules.total_ns
        spent = spent or Spent()
        duration_ns = (fit * spent.time_ns or None) if on_the_clock is None else on_the_clock
        row = replace(row, backward_ns=spent.backward_ns or None)
        if duration_ns is None:
            return row
        return replace(
            row,
            duration_ns=duration_ns,
            share=min(duration_ns / total_ns, 1) if total_ns else None,
            wait_ns=_waiting_ns(duration_ns, spent) if kernels.sees_waits else None,
        )


def _waiting_ns(duration_ns: float, spent: Spent) -> float:
    return spent.wait_ns * min(duration_ns / spent.time_ns, 1) if spent.time_ns else 0.0


def _is_main(unit: Unit) -> bool:
    return not [*unit.lineage()][-1].path


def _values(outputs: list[Slot]) -> dict[str, Any]:
    """The range is that of the first output, and the counts cover them all."""
    if not outputs:
        return {}
    first = outputs[0]
    return {
        "shape": first.shape,
        "dtype": first.dtype,
        "min": first.min,
        "max": first.max,
        "rms": first.rms,
        "nan_count": sum(slot.nan_count or 0 for slot in outputs),
        "inf_count": sum(slot.inf_count or 0 for slot in outputs),
    }
