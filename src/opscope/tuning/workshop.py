"""One copy of the model, which is set to plan after plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from opscope.errors import InputError, closest
from opscope.int8 import fused
from opscope.int8.building import has_finite_weights
from opscope.int8.calibration import calibrate
from opscope.int8.survey import Candidate, survey
from opscope.int8.swapping import Swapper
from opscope.ops.choice import FP32, Choice
from opscope.ops.selector import parse_selector
from opscope.ops.tree import Tree
from opscope.ops.unit import Unit
from opscope.precision.rules.plans import read_plan
from opscope.tuning.batches import Batch, check_runs
from opscope.tuning.conf import Conf
from opscope.tuning.space import Limits, choices_for


class Workshop:
    def __init__(self, original: nn.Module, calibration: Sequence[Batch]) -> None:
        self.original = original
        found = survey(original)
        self.ops, self.skipped = found.ops, found.skipped
        inputs = [batch.inputs for batch in calibration]
        try:
            self.calibrations = calibrate(original, inputs)
        except Exception:
            for batch in calibration:  # Name the batch, if one is to blame.
                check_runs(original, "calibration", batch)
            raise
        self._swapper = Swapper(original, self.calibrations)
        self.blocks = fused.fuse(self._swapper.model, original, inputs)

    @property
    def model(self) -> nn.Module:
        return self._swapper.model

    @property
    def plan(self) -> dict[str, Choice]:
        """Every op's choice as it stands, static ranges filled in."""
        return dict.fromkeys(self.ops, FP32) | self._swapper.plan

    def is_fused(self, path: str) -> bool:
        return any(block.fused and f"{path}.".startswith(f"{block.path}.") for block in self.blocks)

    def set_to(self, plan: Mapping[str, Choice]) -> nn.Module:
        self._swapper.apply(plan)
        return self.model

    def reset(self) -> nn.Module:
        """Go back to a model that computes just what the original does, with no block fused."""
        self._swapper, self.blocks = Swapper(self.original, self.calibrations), []
        return self.model

    def finish(self) -> nn.Module:
        # Blocks then stay fused for a caller who leaves gradients on.
        model = self._swapper.finish().requires_grad_(False)
        now = {block.path: block for block in fused.report(model)}
        self.blocks = [now.get(block.path, block) for block in self.blocks]
        return model

    def absorbed(self) -> dict[str, list[str]]:
        """For each swapped convolution, the modules whose work it has taken over."""
        chains = ((path, self.calibrations.get(path)) for path in self._swapper.plan)
        return {path: list(seen.chain.paths) for path, seen in chains if seen and seen.chain}

    def obstacle(self, op: Candidate) -> str | None:
        if op.path not in self.calibrations:
            return "it did not run on the calibration inputs"
        return None if has_finite_weights(op.module) else "its weights hold NaN or Inf"


def plan_from(file: Path, model: nn.Module) -> dict[str, Choice]:
    """Read a plan for a float model. Ops that it leaves out are in FP32."""
    ops = survey(model).ops
    return dict.fromkeys(ops, FP32) | read_plan(file, _units(model, ops))


def allowed_choices(model: nn.Module, conf: Conf | None) -> dict[str, list[Choice]]:
    ops = survey(model).ops
    limits = dict.fromkeys(ops, conf.limits if conf else Limits())
    units = _units(model, ops)
    for name, own in conf.limits_by_op.items() if conf else ():
        assert conf is not None
        selector, place = parse_selector(name), conf.document.place("quantization", "op_wise", name)
        matched = [
            p
            for p, unit in units.items()
            if any(selector.matches_place(u, None) for u in unit.lineage())
        ]
        if not matched:
            raise InputError(f'{place}: "{name}" matches no op; closest is "{closest(name, ops)}"')
        for path in matched:
            limits[path] = limits[path].overruled_by(own)
            if not _choices(ops[path], limits[path]):
                raise InputError(
                    f'{place}: "{path}", a {ops[path].kind}, has no choice with these settings and '
                    "model_wise's; allow more, or add fp32 to its dtypes"
                )
    return {path: _choices(op, limits[path]) for path, op in ops.items()}


def _choices(op: Candidate, limits: Limits) -> list[Choice]:
    return [choice for choice in choices_for(op.kind, limits) if op.refusal(choice) is None]


def _units(model: nn.Module, ops: Mapping[str, Candidate]) -> dict[str, Unit]:
    tree = Tree(model, "")
    return {path: tree.units[id(op.module)] for path, op in ops.items()}
