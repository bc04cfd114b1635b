"""How a time varies from round to round."""

from typing import NamedTuple

import numpy as np

from opscope.timing.columns import Numbers


class Spread(NamedTuple):
    """For each row of samples. Quartiles, since one interrupted round can take any time at all."""

    typical: Numbers
    spread: Numbers  # half the distance between the quartiles
    log_spread: Numbers  # the same of the times' logarithms
    rounds: int


def spread_of(samples: Numbers) -> Spread:
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75], axis=1)
    # The median would miss an op that runs only now and then, or only on some ranks.
    is_regular = (samples > 0).all(axis=1)
    mean, deviation = samples.mean(axis=1), samples.std(axis=1) / 2
    log_spread = np.log(np.maximum(high, 1) / np.maximum(low, 1)) / 2
    return Spread(
        np.where(is_regular, median, mean),
        np.where(is_regular, (high - low) / 2, deviation),
        np.where(is_regular, log_spread, deviation / np.maximum(mean, 1)),
        samples.shape[1],
    )
