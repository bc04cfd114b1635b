"""What is known about a loss: its size, how far to trust it, and on which rows it was seen."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from opscope.tuning.goal import Goal

# Held-out rows are within the goal; or too few, or beyond it only by chance; or clearly beyond it.
Verdict = Literal["confirmed", "inconclusive", "contradicted"]
_Z_95 = 1.959964
_FEWEST_PARTS = 4


@dataclass(frozen=True)
class Measured:
    baseline: float
    score: float
    loss: float
    # The rest is None where only an `evaluate` function has seen the data.
    rows: int | None = None
    standard_error: float | None = None
    interval: tuple[float, float] | None = None  # of the loss, at 95%
    predictions: int | None = None
    flips: int | None = None


@dataclass(frozen=True)
class Evidence:
    overall: Measured
    held_out: Measured | None = None
    verdict: Verdict | None = None
    # Added to the loss, if the rows are a sample of data that the goal is about.
    margin: float = 0.0

    @property
    def judged_loss(self) -> float:
        return self.overall.loss + self.margin


def verdict_of(held_out: Measured, goal: Goal) -> Verdict:
    if held_out.interval is None:
        return "inconclusive"
    if goal.allows(held_out.loss):
        return "confirmed"
    return "inconclusive" if goal.allows(held_out.interval[0]) else "contradicted"


def jackknife(partial_losses: NDArray[np.float64], step: float = 0.0) -> float | None:
    """Return a loss's standard error, from the losses with each part of the rows left out.

    `step` is what one prediction is worth. Half a flip each way is added, as Agresti and Min do,
    since seeing no flip in a few rows does not prove that there are none.
    """
    parts = len(partial_losses)
    if parts < _FEWEST_PARTS or not np.isfinite(partial_losses).all():
        return None
    return math.sqrt((parts - 1) * float(np.var(partial_losses)) + step**2)


def interval_of(loss: float, standard_error: float, parts: int) -> tuple[float, float]:
    """Student's t at 95%, by its expansion around the normal distribution."""
    z, freedom = _Z_95, parts - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return loss - t * standard_error, loss + t * standard_error
