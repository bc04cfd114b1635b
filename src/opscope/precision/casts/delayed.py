"""Delayed scaling: a tensor is scaled by the amax that it had in earlier steps."""

import math
from collections import deque

import numpy as np
import torch
from torch import Tensor

from opscope.precision.casts.scales import FLOAT32_MAX, divide
from opscope.precision.recipes import Cast, Recipe
from opscope.precision.scalars import Scalar
from opscope.torch_private.dispatcher import unobserved


class DelayedScale:
    """The scale of one tensor of one layer."""

    def __init__(self, recipe: Recipe, cast: Cast) -> None:
        self.scale: Scalar = 1.0
        self._target = math.ldexp(cast.largest, -recipe.margin)
        self._length = recipe.amax_history_len if recipe.amax_compute_algo == "max" else 1
        self._history: deque[float] = deque(maxlen=self._length)
        self._device_history: Tensor | None = None

    def observe(self, amax: Scalar) -> None:
        """Add an amax to the history. While the greatest there is 0 or Inf, the scale stays."""
        if isinstance(amax, Tensor):
            with unobserved():
                self._observe_on_device(amax)
            return
        self._history.append(0.0 if math.isnan(amax) else amax)
        if 0 < (greatest := max(self._history)) < math.inf:
            self.scale = float(np.float32(min(self._target / greatest, FLOAT32_MAX)))

    def _observe_on_device(self, amax: Tensor) -> None:
        newest = amax.float().nan_to_num(0, math.inf).reshape(1)
        earlier = [] if self._device_history is None else [self._device_history.to(amax.device)]
        self._device_history = torch.cat([newest, *earlier])[: self._length]
        greatest = self._device_history.amax()
        scale = divide(self._target, greatest).clamp_max(FLOAT32_MAX)
        self.scale = scale.where((greatest > 0) & (greatest < math.inf), self.scale)
