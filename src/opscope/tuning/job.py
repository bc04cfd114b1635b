"""A whole tuning, from a model and its data to the tuned model and what is known about it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from opscope.errors import InputError
from opscope.int8.building import backend_of
from opscope.kernels.isa import chosen_isa
from opscope.ops.choice import FP32, Choice
from opscope.tuning.batches import Batch
from opscope.tuning.clock import cpu_times_ns, is_busy, wall_times_ns
from opscope.tuning.evidence import Evidence
from opscope.tuning.journal import Journal, fingerprint
from opscope.tuning.judges import Judge
from opscope.tuning.menus import Menu
from opscope.tuning.outcome import Block, Outcome, Speed, TunedOp
from opscope.tuning.saving import Parts
from opscope.tuning.settings import Asked, Settings
from opscope.tuning.tuner import Tuner, Watchers
from opscope.tuning.workload import Workload
from opscope.tuning.workshop import Workshop, allowed_choices, plan_from

# A tuned model with less than this of the original's speed is given up.
_CLEARLY_SLOWER = 0.93
_ONLY_ORIGINAL = "only the original, with no block fused, meets the goal"
_NO_GAIN = "the best plan was slower than the original as a whole"


@dataclass(frozen=True)
class Job:
    name: str
    original: nn.Module  # in eval mode, and ours to put hooks on
    calibration: Sequence[Batch]
    workload: Workload
    judge: Judge
    data: str
    data_fingerprint: str
    asked: Asked
    settings: Settings

    def fingerprints(self, allowed: dict[str, list[Choice]]) -> dict[str, str]:
        classes = [(path, type(module).__name__) for path, module in self.original.named_modules()]
        settings = self.settings
        return {
            "model": fingerprint([classes, *self.original.state_dict().values()]),
            "data": fingerprint([self.data_fingerprint, self.asked.seed, len(self.calibration)]),
            "goal": fingerprint([self.judge.metric_name, settings.goal, settings.objective]),
            "allowed choices": fingerprint(allowed.items()),
            "instruction set": chosen_isa(),
        }


def run(
    job: Job, open_journal: Callable[[dict[str, str]], Journal], watchers: Watchers
) -> tuple[Parts, Outcome]:
    start_s, goal = time.monotonic(), job.settings.goal
    # Mistakes in the user's files come before the long wait for a baseline.
    given = None if job.asked.plan is None else plan_from(job.asked.plan, job.original)
    allowed = allowed_choices(job.original, job.asked.conf)
    journal = open_journal(job.fingerprints(allowed)) if given is None else Journal(None, {}, False)

    baseline = job.judge.start(watchers.tick("Scoring the original"))
    # An evaluate function shows its data only through this.
    journal.expect({"original's score": f"{baseline:.4g}"})
    for trial in journal.state.trials:
        # No checksum covers a user's function, so a goal is met only by a score taken now.
        if trial.confirmed and goal.allows(trial.confirmed.judged_loss):
            trial.confirmed = None
    watchers.progress(0, "Calibrating")
    shop = Workshop(job.original, job.calibration)
    tuner = Tuner(shop, job.judge, job.settings, journal, watchers, start_s)
    reasons = {path: reason for path, op in shop.ops.items() if (reason := shop.obstacle(op))}
    confirm = partial(job.judge.confirm, tick=watchers.tick("Confirming"))
    if given is not None:
        evidence, stopped_by = confirm(_follow(shop, given, job.asked.plan), "given"), None
        reasons = dict.fromkeys(given, "the plan says so")
    else:
        reasons |= {path: "conf.yaml says so" for path in allowed if allowed[path] == [FP32]}
        searched = {path: choices for path, choices in allowed.items() if path not in reasons}
        tuner.measure_ops(searched, job.workload, job.calibration, job.asked.seed)
        evidence, stopped_by = tuner.search()

    watchers.progress(0, "Timing")
    speed = _race(job, shop.model, is_busy())
    may_give_up = given is None and all(FP32 in choices for choices in allowed.values())
    why = may_give_up and _why_give_up(job, shop, evidence, speed, stopped_by)
    is_kept = True
    if why and goal.allows((plain := confirm(job.original, "original")).judged_loss):
        evidence, speed, is_kept = plain, _race(job, shop.reset(), speed.was_busy), False
        reasons = dict.fromkeys(shop.ops, why) | reasons

    model = shop.finish()
    menus = {menu.path: menu for menu in journal.state.menus}
    outcome = Outcome(
        name=job.name,
        data=job.data,
        metric=job.judge.metric_name,
        goal=goal,
        met_goal=goal.allows(evidence.judged_loss),
        evidence=evidence,
        speed=speed,
        fp32_bytes=_size_bytes(job.original),
        tuned_bytes=_size_bytes(model),
        ops=[
            _tuned_op(shop, model, path, choice, menus.get(path), reasons.get(path))
            for path, choice in shop.plan.items()
        ],
        skipped=shop.skipped,
        blocks=[Block(block.path, block.fused, block.reason) for block in shop.blocks],
        trials=tuner.summaries(is_kept),
        resumed_trials=journal.resumed_trials,
        stopped_by=stopped_by,
        seconds=time.monotonic() - start_s,
        notes=list(job.settings.notes),
    )
    originals = {path: fingerprint(op.module.parameters()) for path, op in shop.ops.items()}
    return Parts(model, shop.plan, shop.absorbed(), originals), outcome


def _why_give_up(
    job: Job, shop: Workshop, evidence: Evidence, speed: Speed, stopped_by: str | None
) -> str | None:
    """Say why the original itself may be a better answer than the search's, if it may."""
    goal = job.settings.goal
    if not goal.allows(evidence.judged_loss):
        # The search's most faithful plan still had its blocks fused, which rounds differently.
        is_fused = any(block.fused for block in shop.blocks)
        return _ONLY_ORIGINAL if is_fused and goal.allows(0) and stopped_by is None else None
    if job.settings.objective == "size" or speed.speed_up > _CLEARLY_SLOWER:
        return None
    # By both clocks, since a passing load on the machine can upset one.
    again = _race(job, shop.model, was_busy=True)
    return _NO_GAIN if again.speed_up <= _CLEARLY_SLOWER else None


def _follow(shop: Workshop, plan: dict[str, Choice], file: Path | None) -> nn.Module:
    try:
        return shop.set_to(plan)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _race(job: Job, tuned: nn.Module, was_busy: bool) -> Speed:
    arms = [partial(job.workload.run, model) for model in (job.original, tuned)]
    before_ns, after_ns = (cpu_times_ns if was_busy else wall_times_ns)(arms, 3, 0.3)
    threads = 1 if was_busy else torch.get_num_threads()
    return Speed(job.workload.description, threads, before_ns, after_ns, was_busy)


def _size_bytes(model: nn.Module) -> int:
    tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _tuned_op(
    shop: Workshop,
    model: nn.Module,
    path: str,
    choice: Choice,
    menu: Menu | None,
    reason: str | None,
) -> TunedOp:
    op = shop.ops[path]
    found = TunedOp(path, op.kind, choice, op.parameters, backend_of(model.get_submodule(path)))
    if menu is None:
        return replace(found, reason=reason if choice == FP32 else None)
    options = {option.choice: option for option in menu.options}
    option = options[replace(choice, activation_range=None)]
    if choice == FP32 and reason is None:
        is_quickest = menu.is_slowed or option.time_ns <= min(o.time_ns for o in menu.options)
        reason = "its error is not worth the time saved"
        if is_quickest:
            reason = (
                "INT8 saves too little" if op.kind == "embedding" else "INT8 is no faster for it"
            )
    return replace(
        found,
        reason=reason,
        error=option.error,
        time_ns=option.time_ns,
        fp32_time_ns=options[FP32].time_ns if FP32 in options else None,
    )
